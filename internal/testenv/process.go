package testenv

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

const (
	// patience bounds every wait. It is sized for a heavily loaded machine.
	patience     = 60 * time.Second
	pollInterval = 10 * time.Millisecond
)

// tether leaves a watcher behind and becomes the program, which so remains our direct child.
// When descriptor 3 reaches its end, the watcher sends the signal $0 to the process group that
// the two share. It is forked twice because servers take an unknown child for one of their own.
const tether = `( (trap '' HUP; read -r _ <&3; kill -s "$0" 0) >/dev/null 2>&1 4>&- & ); exec "$@" 3<&-`

// A process is a running program that cannot outlive this one.
type process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error // how it ended, set before done is closed
}

// tethered prepares a command for [startProcess]. The signal, such as "KILL", must end it
// promptly. Its own process group keeps Ctrl-C from reaching it before its owner has finished.
func tethered(signal, program string, args ...string) *exec.Cmd {
	cmd := exec.Command("/bin/sh", append([]string{"-c", tether, signal, program}, args...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd
}

func startProcess(cmd *exec.Cmd) (*process, error) {
	watched, held, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer watched.Close()
	cmd.ExtraFiles = append([]*os.File{watched}, cmd.ExtraFiles...)
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, held.Close())
	}
	p := &process{cmd: cmd, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		defer held.Close()
		p.err = cmd.Wait()
	}()
	return p, nil
}

func (p *process) running() bool {
	if p == nil {
		return false
	}
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// stop sends the signal and waits for the end, killing a process that takes too long.
func (p *process) stop(signal syscall.Signal) {
	if !p.running() {
		return
	}
	_ = p.cmd.Process.Signal(signal) // Fails only if it has just ended.
	select {
	case <-p.done:
	case <-time.After(patience):
		_ = p.cmd.Process.Kill()
		<-p.done
	}
}

// await polls until ready succeeds, the process ends, or time runs out.
func (p *process) await(ctx context.Context, ready func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, 3*patience)
	defer cancel()
	for {
		err := ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-p.done:
			return fmt.Errorf("ended while starting: %s", p.cmd.ProcessState)
		case <-ctx.Done():
			return fmt.Errorf("not ready (%w): %w", ctx.Err(), err)
		case <-time.After(5 * pollInterval):
		}
	}
}

// listen takes a loopback port below the range that the kernel gives to outgoing connections,
// so that none of them takes the port while its server is down.
func listen() (listener net.Listener, err error) {
	for range 100 {
		if listener, err = net.Listen("tcp", loopback(10000+rand.IntN(22000))); err == nil {
			return listener, nil
		}
	}
	return nil, fmt.Errorf("find a free port: %w", err)
}

func freePort() (int, error) {
	listener, err := listen()
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }
