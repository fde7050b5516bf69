package main

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

type migrateFilesCmd struct {
	Folder given  `arg:"" optional:"" default:"supabase/migrations" help:"The folder (${default})."`
	After  uint16 `placeholder:"VERSION" help:"Leave out the migrations up to this version."`
	Check  bool   `help:"Write nothing, and exit with 1 if a file is missing or differs."`
}

// versionLayout starts a file's name, and is the order in which files are applied.
const versionLayout = "20060102150405"

// fileName is a script's file's name, after its version.
func (s script) fileName() string { return "pgmill_" + s.Schema + "_" + s.Name + ".sql" }

func (c migrateFilesCmd) Run(e *env) error {
	scripts, err := migrateSQLCmd{c.After}.scripts(e)
	if err != nil {
		return err
	}
	folder := string(c.Folder)
	present, err := os.ReadDir(folder)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Dating them back keeps a migration that is made next from coming between them.
	next, paths := time.Now().UTC().Add(-time.Duration(len(scripts))*time.Second), map[string]string{}
	for _, file := range present {
		version, rest, _ := strings.Cut(file.Name(), "_")
		paths[rest] = filepath.Join(folder, file.Name())
		if at, err := time.Parse(versionLayout, version); err == nil && at.After(next) {
			next = at
		}
	}

	files := map[string][]string{"written": {}, "missing": {}, "changed": {}}
	for _, s := range scripts {
		state, path := "missing", paths[s.fileName()]
		switch {
		case path != "":
			content, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			state = when(strings.TrimSpace(strings.ReplaceAll(string(content), "\r\n", "\n")) != strings.TrimSpace(s.SQL), "changed")
		case c.Check:
			path = s.fileName()
		default:
			next = next.Add(time.Second)
			state, path = "written", filepath.Join(folder, next.Format(versionLayout)+"_"+s.fileName())
			if err := createFile(path, s.SQL); err != nil {
				return err
			}
		}
		if state != "" {
			files[state] = append(files[state], path)
		}
	}
	err = e.result(files, func() {
		var rows table
		for _, state := range slices.Sorted(maps.Keys(files)) {
			for _, path := range files[state] {
				rows.add(state, path)
			}
		}
		if e.table(rows); rows == nil {
			e.say("%s is up to date.", oneLine(folder))
		}
	})
	switch {
	case len(files["missing"]) > 0:
		return fmt.Errorf("%s lacks %s; run this without --check", folder, counted(len(files["missing"]), "migration"))
	case len(files["changed"]) > 0:
		return fmt.Errorf("%s in %s no longer match pgmill's, and were left as they are", counted(len(files["changed"]), "file"), folder)
	}
	return err
}

// createFile never replaces a file, and leaves no half of one.
func createFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}
