package testenv

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func init() {
	RegisterChild("server owner", func([]string) error {
		server, err := StartPrivatePostgres(context.Background())
		if err != nil {
			return err
		}
		if err := server.Restart(context.Background()); err != nil {
			return err
		}
		fmt.Println("serving", server.admin.Host, server.cluster.dir.path)
		time.Sleep(time.Hour)
		return nil
	})
	RegisterChild("complainer", func(args []string) error { return errors.New(strings.Join(args, "|")) })
}

func TestServerAndItsFolderEndWithTheirOwner(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			owner := StartChild(t, "server owner")
			words := strings.SplitN(owner.WaitLine("serving "), " ", 3)
			address, dir := words[1], words[2]
			require.DirExists(t, dir)

			owner.Signal(signal)
			require.Error(t, owner.Wait())
			Eventually(t, "the folder to go", func() bool { return !exists(dir) })
			_, err := net.Dial("tcp", address)
			assert.ErrorIs(t, err, syscall.ECONNREFUSED)
		})
	}
}

func TestChildGetsItsArgumentsAndReportsItsError(t *testing.T) {
	t.Parallel()
	child := StartChild(t, "complainer", "two words", "-$HOME")
	require.Error(t, child.Wait())
	assert.Equal(t, "two words|-$HOME", child.WaitLine("two"))
}
