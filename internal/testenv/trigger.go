package testenv

import (
	"bufio"
	"context"
	"os"
	"sync"
	"syscall"
)

// triggerScript makes a pipe for the answer, sends its name down the pipe $0, and waits.
const triggerScript = `set -e
test -p "$0"
mkfifo "$0.$$"
exec 3<>"$0.$$"
echo "$$" >"$0"
read -r answer <&3
rm -f "$0.$$"
test "$answer" = ok || { echo "$answer" >&2; exit 1; }`

// A trigger lets a command line call a function in this process, one call at a time.
// A server that is restarted this way remains our child.
type trigger struct {
	requests *os.File
	close    func()
}

func newTrigger(path string, action func(context.Context) error) (*trigger, error) {
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		return nil, err
	}
	// Open for writing too, so that the pipe does not end when a command has gone.
	requests, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		for lines := bufio.NewScanner(requests); lines.Scan() && lines.Text() != ""; {
			answer := "ok"
			if err := action(context.Background()); err != nil {
				answer = err.Error()
			}
			if reply, err := os.OpenFile(path+"."+lines.Text(), os.O_RDWR, 0); err == nil {
				_, _ = reply.WriteString(answer + "\n") // The command may have been killed.
				_ = reply.Close()
			}
		}
	})
	return &trigger{requests: requests, close: sync.OnceFunc(func() {
		_ = os.Remove(path)
		_, _ = requests.WriteString("\n") // Ends the loop after the requests already made.
		serving.Wait()
		_ = requests.Close()
	})}, nil
}

func (t *trigger) command() []string {
	return []string{"/bin/sh", "-c", triggerScript, t.requests.Name()}
}
