package testenv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"

	"github.com/gofrs/flock"
	"golang.org/x/sync/errgroup"
)

// A program is something that we run, and the ways to get it.
type program struct {
	name   string
	places []string // patterns tried in order, the last match of each first; a bare name means PATH
	beside string   // a file that a complete installation has in the same folder
	conda  string   // its conda-forge package, if any
	apt    string
	brew   string
}

// Install gets, all at once, everything that would otherwise be installed on first use.
func Install(ctx context.Context) error {
	user, err := unprivileged()
	if err != nil {
		return err
	}
	var installs errgroup.Group
	installs.Go(func() error { _, err := findPostgres(ctx, user); return err })
	installs.Go(func() error { _, err := fetchPgmq(ctx); return err })
	installs.Go(func() error { _, err := rabbitMQProgram.path(ctx, nil); return err })
	installs.Go(func() error { _, err := pgBouncerProgram.path(ctx, user); return err })
	installs.Go(func() error { _, err := Chromium(ctx); return err })
	return installs.Wait()
}

// Chromium returns the path of a Chromium or Chrome browser, installing one if need be.
func Chromium(ctx context.Context) (string, error) {
	return program{
		name: "chromium",
		places: []string{
			"chromium", "chromium-browser", "google-chrome",
			"/Applications/Chromium.app/Contents/MacOS/Chromium",
			"/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
		},
		apt:  "chromium",
		brew: "--cask chromium",
	}.path(ctx, nil)
}

// path returns a copy of the program that the user can run, installing one if there is none.
func (p program) path(ctx context.Context, user *syscall.Credential) (string, error) {
	// Look under the lock too: a program that is being installed is there before it works.
	cache, unlock, err := lockCache(ctx, p.name)
	if err != nil {
		return "", err
	}
	defer unlock()

	prefix := filepath.Join(cache, p.name)
	complete := filepath.Join(prefix, ".complete")
	if path, ok := p.find(user, p.places...); ok {
		return path, nil
	}
	var failures error
	if p.conda != "" && onPath("micromamba") && reachable(user, cache) {
		if !exists(complete) {
			failures = p.installWithMicromamba(ctx, prefix, complete)
		}
		if path, ok := p.find(user, filepath.Join(prefix, "bin", p.name)); ok && failures == nil {
			return path, nil
		}
	}
	if os.Geteuid() == 0 && onPath("apt-get") {
		err := p.installWithApt(ctx)
		if path, ok := p.find(user, p.places...); ok && err == nil {
			return path, nil
		}
		failures = errors.Join(failures, err)
	}
	advice := "sudo apt-get install " + p.apt
	if runtime.GOOS == "darwin" {
		advice = "brew install " + p.brew
	}
	return "", errors.Join(failures, fmt.Errorf("%s is not installed; run: %s", p.name, advice))
}

func (p program) find(user *syscall.Credential, places ...string) (string, bool) {
	for _, place := range places {
		matches := []string{place}
		if filepath.IsAbs(place) && !exists(place) {
			matches, _ = filepath.Glob(place) // A malformed pattern matches nothing.
		}
		for _, match := range slices.Backward(matches) {
			path, err := exec.LookPath(match)
			if err != nil {
				continue
			}
			if exists(filepath.Join(filepath.Dir(path), p.beside)) && reachable(user, path) {
				return path, true
			}
		}
	}
	return "", false
}

func (p program) installWithMicromamba(ctx context.Context, prefix, complete string) error {
	fmt.Fprintf(os.Stderr, "Installing %s from conda-forge into %s\n", p.conda, prefix)
	if err := os.RemoveAll(prefix); err != nil {
		return err
	}
	err := runTool(ctx, "micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
		"--root-prefix", filepath.Join(filepath.Dir(prefix), "micromamba"),
		"--override-channels", "--channel", "conda-forge", p.conda)
	if err != nil {
		return err
	}
	return os.WriteFile(complete, nil, 0o644)
}

func (p program) installWithApt(ctx context.Context) error {
	_, unlock, err := lockCache(ctx, "apt")
	if err != nil {
		return err
	}
	defer unlock()
	fmt.Fprintf(os.Stderr, "Installing %s with apt-get\n", p.apt)
	// The lists at hand may do even if they cannot be refreshed.
	updateErr := runTool(ctx, "apt-get", "update", "-qq")
	err = runTool(ctx, "apt-get", "install", "-qq", "--no-install-recommends",
		"-o", "DPkg::Lock::Timeout=300", p.apt)
	if err != nil {
		return errors.Join(updateErr, err)
	}
	return nil
}

func runTool(ctx context.Context, name string, args ...string) error {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env = append(os.Environ(), "DEBIAN_FRONTEND=noninteractive")
	cmd.WaitDelay = patience
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, bytes.TrimSpace(out))
	}
	return nil
}

// lockCache returns the cache folder, holding the named lock against every other process.
func lockCache(ctx context.Context, name string) (dir string, unlock func(), err error) {
	if dir, err = cacheDir(); err != nil {
		return "", nil, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", nil, fmt.Errorf("%w (PGMILL_CACHE names another folder)", err)
	}
	lock := flock.New(filepath.Join(dir, name+".lock"), flock.SetPermissions(0o644))
	if _, err := lock.TryLockContext(ctx, 5*pollInterval); err != nil {
		return "", nil, fmt.Errorf("lock %s: %w", lock.Path(), err)
	}
	return dir, func() { _ = lock.Close() }, nil
}

func cacheDir() (string, error) {
	if dir := os.Getenv("PGMILL_CACHE"); dir != "" {
		return filepath.Abs(dir)
	}
	if _, source, _, _ := runtime.Caller(0); filepath.IsAbs(source) && exists(source) {
		return filepath.Join(filepath.Dir(source), "..", "..", ".cache"), nil
	}
	dir, err := os.UserCacheDir()
	return filepath.Join(dir, "pgmill"), err
}

func onPath(name string) bool {
	_, err := exec.LookPath(name)
	return err == nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
