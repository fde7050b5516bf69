package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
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

// addPgmqExtension leaves the installed Postgres untouched. The server finds its extensions
// relative to its own program, so a copy of that runs in a mirror of the installation's folders.
func (c *cluster) addPgmqExtension(ctx context.Context) error {
	pgConfig := filepath.Join(filepath.Dir(c.postgres), "pg_config")
	out, err := exec.CommandContext(ctx, pgConfig, "--bindir", "--pkglibdir", "--sharedir").Output()
	if err != nil {
		return fmt.Errorf("%s: %w", pgConfig, err)
	}
	dirs := strings.Split(strings.TrimSpace(string(out)), "\n")
	if len(dirs) != 3 {
		return fmt.Errorf("%s printed %q, want three folders", pgConfig, out)
	}
	bin, lib, share := dirs[0], dirs[1], dirs[2]
	extensions := filepath.Join(share, "extension")
	root := c.dir.file("mirror")

	files := map[string][]byte{}
	if files[filepath.Join(bin, "postgres")], err = os.ReadFile(c.postgres); err != nil {
		return err
	}
	for _, name := range []string{pgmqControl, pgmqScript} {
		if files[filepath.Join(extensions, name)], err = pgmqFile(ctx, name); err != nil {
			return err
		}
	}
	for path, content := range files {
		path = filepath.Join(root, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), writeProgram(path, content)); err != nil {
			return err
		}
	}
	for _, dir := range []string{lib, share, extensions} {
		if err := linkMissing(dir, filepath.Join(root, dir)); err != nil {
			return err
		}
	}
	c.postgres = filepath.Join(root, bin, "postgres")
	return nil
}

// writeProgram keeps other goroutines from forking while the file is open: Linux refuses to run
// a program that some process has open for writing.
func writeProgram(path string, content []byte) error {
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
