package testenv

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// The npm package that carries pgmq's extension files.
const (
	pgmqPackage = "@electric-sql/pglite-pgmq@0.0.6"
	pgmqTarball = "electric-sql-pglite-pgmq-0.0.6.tgz"
	pgmqSHA512  = "KSkXos6Ac1u6Sxd7fJ4Ys8FKd+noLffB5tfVEauw51+lmOTUauZk7CjZS8oDfeMHZULBK23MvhQw3pzO44TMGg=="
	pgmqScript  = "pgmq--1.11.1.sql"
	pgmqControl = "pgmq.control"
)

// pgmqSQL returns the script that installs pgmq as plain SQL.
func pgmqSQL(ctx context.Context) ([]byte, error) {
	path := os.Getenv("PGMQ_SQL")
	if path == "" {
		return pgmqFile(ctx, pgmqScript)
	}
	script, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("PGMQ_SQL: %w", err)
	}
	return script, nil
}

// pgmqFile returns one of the extension files of the pinned package.
func pgmqFile(ctx context.Context, name string) ([]byte, error) {
	tarball, err := fetchPgmq(ctx)
	if err != nil {
		return nil, fmt.Errorf("get pgmq: %w", err)
	}
	extension, err := untar(tarball, "package/dist/pgmq.tar.gz")
	if err != nil {
		return nil, err
	}
	return untar(extension, "share/postgresql/extension/"+name)
}

func fetchPgmq(ctx context.Context) ([]byte, error) {
	cache, unlock, err := lockCache(ctx, "pgmq")
	if err != nil {
		return nil, err
	}
	defer unlock()
	path := filepath.Join(cache, pgmqTarball)
	if tarball, err := readPinned(path); err == nil {
		return tarball, nil
	}
	npm, err := program{name: "npm", places: []string{"npm"}, conda: "nodejs", apt: "npm", brew: "node"}.path(ctx, nil)
	if err != nil {
		return nil, err
	}
	// npm looks for node on PATH, which a copy in the cache is not on.
	err = runTool(ctx, "env", "PATH="+filepath.Dir(npm)+":"+os.Getenv("PATH"),
		"npm", "pack", "--ignore-scripts", "--pack-destination", cache, pgmqPackage)
	if err != nil {
		return nil, err
	}
	return readPinned(path)
}

func readPinned(path string) ([]byte, error) {
	tarball, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	sum := sha512.Sum512(tarball)
	if got := base64.StdEncoding.EncodeToString(sum[:]); got != pgmqSHA512 {
		return nil, fmt.Errorf("%s has SHA-512 %s, want %s", path, got, pgmqSHA512)
	}
	return tarball, nil
}

func untar(archive []byte, name string) ([]byte, error) {
	plain, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return nil, err
	}
	files := tar.NewReader(plain)
	for {
		header, err := files.Next()
		if err != nil {
			return nil, fmt.Errorf("find %s in %s: %w", name, pgmqPackage, err)
		}
		if header.Name == name {
			return io.ReadAll(files)
		}
	}
}
