package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

var extensionPostgres = shared(func(ctx context.Context) (*Postgres, error) {
	c, err := newCluster(ctx, noFsync)
	if err != nil {
		return nil, err
	}
	if err := c.addPgmqExtension(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("add the pgmq extension: %w", err), c.close())
	}
	return startCluster(ctx, c)
})

// ExtensionURL is like [URL], with pgmq installed by CREATE EXTENSION. The database is always
// on a private server and has the pinned pgmq, whatever DATABASE_URL and PGMQ_SQL say.
func ExtensionURL(t testing.TB) string {
	t.Helper()
	url := testDatabase(t, extensionPostgres, (*Postgres).CreateBareDatabase)
	check(t, execSQL(t.Context(), url, "CREATE EXTENSION pgmq"))
	return url
}

// addPgmqExtension makes the extension available without touching the installed Postgres.
func (c *cluster) addPgmqExtension(ctx context.Context) error {
	major, err := os.ReadFile(c.dir.file("data/PG_VERSION"))
	if err != nil {
		return err
	}
	share := c.dir.file("share")
	if version, _ := strconv.Atoi(strings.TrimSpace(string(major))); version >= 18 {
		c.settings = append(c.settings, "extension_control_path="+share+":$system")
	} else if share, err = c.moveToMirror(ctx); err != nil {
		return err
	}
	for _, name := range []string{pgmqControl, pgmqScript} {
		content, err := pgmqFile(ctx, name)
		if err != nil {
			return err
		}
		if err := place(filepath.Join(share, "extension", name), content); err != nil {
			return err
		}
	}
	return nil
}

// moveToMirror is for servers that look for extensions only relative to their own program.
// It puts a copy of that in a mirror of the installation, and returns the mirror's share folder.
func (c *cluster) moveToMirror(ctx context.Context) (string, error) {
	pgConfig := filepath.Join(filepath.Dir(c.postgres), "pg_config")
	out, err := exec.CommandContext(ctx, pgConfig, "--bindir", "--pkglibdir", "--sharedir").Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w", pgConfig, err)
	}
	dirs := strings.Split(strings.TrimSpace(string(out)), "\n")
	if len(dirs) != 3 {
		return "", fmt.Errorf("%s printed %q, want three folders", pgConfig, out)
	}
	bin, lib, share := dirs[0], dirs[1], dirs[2]
	root := c.dir.file("mirror")

	program, err := os.ReadFile(c.postgres)
	if err != nil {
		return "", err
	}
	c.postgres = filepath.Join(root, bin, "postgres")
	if err := place(c.postgres, program); err != nil {
		return "", err
	}
	for _, dir := range []string{filepath.Join(share, "extension"), share, lib} {
		if err := linkMissing(dir, filepath.Join(root, dir)); err != nil {
			return "", err
		}
	}
	return filepath.Join(root, share), nil
}

// place writes a file, replacing a link in its place instead of writing through it.
func place(path string, content []byte) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.RemoveAll(path)); err != nil {
		return err
	}
	// Linux refuses to run a program that a process, such as a fresh fork, has open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return os.WriteFile(path, content, 0o755)
}

// linkMissing links every entry of dir into mirror, except those that mirror already has.
func linkMissing(dir, mirror string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(mirror, 0o755); err != nil {
		return err
	}
	for _, entry := range entries {
		err := os.Symlink(filepath.Join(dir, entry.Name()), filepath.Join(mirror, entry.Name()))
		if err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
	}
	return nil
}
