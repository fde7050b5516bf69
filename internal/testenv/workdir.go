package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

// A workdir is a server's temporary folder, with the log of the programs that run in it.
// A janitor process removes it when the last copy of inUse is closed: ours, and the one that
// each of those programs inherits.
type workdir struct {
	path    string
	user    *syscall.Credential // who runs the programs; nil for the current user
	inUse   *os.File
	janitor *exec.Cmd
}

func newWorkdir(server string, user *syscall.Credential) (*workdir, error) {
	parent := os.TempDir()
	if !reachable(user, parent) {
		parent = "/tmp"
	}
	path, err := os.MkdirTemp(parent, "pgmill-"+server+"-")
	if err != nil {
		return nil, err
	}
	watched, inUse, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	defer watched.Close()
	janitor := exec.Command("/bin/sh", "-c", `trap '' HUP; read -r _; rm -rf "$0"`, path)
	janitor.Stdin = watched
	janitor.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := janitor.Start(); err != nil {
		return nil, errors.Join(err, inUse.Close(), os.Remove(path))
	}
	w := &workdir{path: path, user: user, inUse: inUse, janitor: janitor}
	if user != nil {
		if err := os.Chown(path, int(user.Uid), int(user.Gid)); err != nil {
			return nil, errors.Join(err, w.remove())
		}
	}
	return w, nil
}

func (w *workdir) file(name string) string { return filepath.Join(w.path, name) }

// write creates a file that the server can read. The folder itself keeps other users out.
func (w *workdir) write(name, content string) error {
	if err := os.WriteFile(w.file(name), []byte(content), 0o600); err != nil || w.user == nil {
		return err
	}
	return os.Chown(w.file(name), int(w.user.Uid), int(w.user.Gid))
}

// start runs a [tethered] command in the folder, in a clean environment plus cmd.Env.
func (w *workdir) start(cmd *exec.Cmd) (*process, error) {
	log, err := os.OpenFile(w.file("log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Dir = w.path
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + w.path, "LC_ALL=C"}, cmd.Env...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.ExtraFiles = []*os.File{w.inUse}
	cmd.SysProcAttr.Credential = w.user
	return startProcess(cmd)
}

// serve starts a server and waits until it is ready. One that is not gets the stop signal.
func (w *workdir) serve(
	ctx context.Context, cmd *exec.Cmd, stop syscall.Signal, ready func(context.Context) error,
) (*process, error) {
	p, err := w.start(cmd)
	if err != nil {
		return nil, err
	}
	if err := p.await(ctx, ready); err != nil {
		p.stop(stop)
		return nil, w.withLog(err)
	}
	return p, nil
}

// run runs a program to its end.
func (w *workdir) run(ctx context.Context, program string, args ...string) error {
	p, err := w.start(tethered("TERM", program, args...))
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		p.stop(syscall.SIGTERM)
		return ctx.Err()
	case <-p.done:
	}
	if p.err != nil {
		return w.withLog(fmt.Errorf("%s: %w", program, p.err))
	}
	return nil
}

func (w *workdir) withLog(err error) error {
	log, _ := os.ReadFile(w.file("log")) // The error stands without it.
	return fmt.Errorf("%w\n%s", err, log[max(0, len(log)-4000):])
}

// remove deletes the folder. Its programs must have been stopped.
func (w *workdir) remove() error {
	giveUp := time.AfterFunc(patience, func() { _ = w.janitor.Process.Kill() })
	defer giveUp.Stop()
	if err := errors.Join(w.inUse.Close(), w.janitor.Wait()); err != nil {
		return fmt.Errorf("remove %s: %w", w.path, err)
	}
	return nil
}

// unprivileged returns who runs servers that refuse to run as root, or nil if we are not root.
func unprivileged() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return nil, fmt.Errorf("find a user other than root: %w", err)
	}
	uid, uidErr := strconv.Atoi(nobody.Uid)
	gid, gidErr := strconv.Atoi(nobody.Gid)
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, errors.Join(uidErr, gidErr)
}

// reachable reports whether the user can enter a folder or run a program.
func reachable(user *syscall.Credential, path string) bool {
	if user == nil {
		return true
	}
	cmd := exec.Command("/bin/sh", "-c", `test -x "$0"`, path)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: user}
	return cmd.Run() == nil
}
