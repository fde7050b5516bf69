package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5"
)

// StartStandby starts a server that replicates a private one asynchronously.
// Its Close is the caller's to call.
func (p *Postgres) StartStandby(ctx context.Context) (*Postgres, error) {
	if p.cluster == nil {
		return nil, errNotPrivate
	}
	c, err := newClusterBy(ctx, p.cluster.settings, "pg_basebackup", "--dbname="+p.cluster.url(), "--checkpoint=fast", "--write-recovery-conf")
	if err != nil {
		return nil, fmt.Errorf("set up a standby: %w", err)
	}
	standby, err := startCluster(ctx, c)
	if err != nil {
		return nil, err
	}
	standby.primary = p.cluster
	return standby, nil
}

// CatchUp waits until a standby has all that its primary has committed.
func (p *Postgres) CatchUp(ctx context.Context) error {
	var position string
	err := withConn(ctx, p.primary.url(), func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT pg_current_wal_flush_lsn()::text").Scan(&position)
	})
	if err != nil {
		return err
	}
	return execSQL(ctx, p.cluster.url(), `DO $$ BEGIN
		WHILE pg_last_wal_replay_lsn() < '`+position+`' LOOP PERFORM pg_sleep(0.01); END LOOP; END $$`)
}

// Disconnect makes a standby lag: it gets nothing that its primary commits from now on.
func (p *Postgres) Disconnect(ctx context.Context) error {
	if err := os.Truncate(p.cluster.dir.file("data/postgresql.auto.conf"), 0); err != nil {
		return err
	}
	return p.cluster.restart(ctx)
}

// TakeOver promotes a standby, crashes its primary, and moves to the primary's
// port. The URLs of the primary's databases then lead to the promoted server.
func (p *Postgres) TakeOver(ctx context.Context) error {
	if p.primary == nil {
		return errors.New("the server is not a standby")
	}
	if err := execSQL(ctx, p.cluster.url(), "SELECT pg_promote()"); err != nil {
		return fmt.Errorf("promote the standby: %w", err)
	}
	p.primary.crash()
	p.cluster.port, p.admin.Host = p.primary.port, loopback(p.primary.port)
	return p.cluster.restart(ctx)
}
