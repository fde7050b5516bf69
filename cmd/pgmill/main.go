// Command pgmill is the operator's tool for a database that pgmill works in. It
// migrates schemas, forwards an outbox, and shows and mends what waits or was set
// aside, all through package admin. Run "pgmill --help", or see docs/command.md.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"
	"golang.org/x/term"

	"github.com/pgmill/pgmill"
)

const (
	exitFailed      = 1
	exitUsage       = 2
	exitInterrupted = 130
)

const description = `Operate pgmill's queues, outboxes, inboxes and intents.

Exit codes: 0 done, 1 failed or not found, 2 wrong usage or config, 130 interrupted.`

type cli struct {
	globals
	Version kong.VersionFlag `help:"Print the version."`

	Migrate migrateCmd `cmd:"" group:"Run" help:"Create or upgrade pgmill's tables."`
	Forward forwardCmd `cmd:"" group:"Run" help:"Move an outbox into the configured transport, until stopped."`
	Prune   pruneCmd   `cmd:"" group:"Run" help:"Delete old records of finished work."`

	Status    statusCmd    `cmd:"" group:"Look" help:"Count what is waiting and what was set aside."`
	List      listCmd      `cmd:"" group:"Look" help:"List messages in any state, a line each."`
	Show      showCmd      `cmd:"" group:"Look" help:"Print messages in full, with headers and payload."`
	Failures  failuresCmd  `cmd:"" group:"Look" help:"Group failures by topic, handler and kind of error."`
	Trace     traceCmd     `cmd:"" group:"Look" help:"Show where a message has been, and what it caused."`
	Schedules schedulesCmd `cmd:"" group:"Look" help:"List recurring commands, with their next and last run."`
	Services  servicesCmd  `cmd:"" group:"Look" help:"List services, with their replicas, subscriptions and destinations."`
	Console   consoleCmd   `cmd:"" group:"Look" help:"Serve the web console on this machine, until stopped."`
	Doctor    doctorCmd    `cmd:"" group:"Look" help:"Check the database's set-up, and say what to do."`

	Retry        retryCmd        `cmd:"" group:"Change" help:"Send failed messages on their way again."`
	RunNow       runNowCmd       `cmd:"" group:"Change" help:"Make scheduled or retrying messages due."`
	Cancel       cancelCmd       `cmd:"" group:"Change" help:"Delete messages that are waiting."`
	Discard      discardCmd      `cmd:"" group:"Change" help:"Delete messages that were set aside."`
	Pause        pauseCmd        `cmd:"" group:"Change" help:"Pause a queue, a destination, a command or a schedule."`
	Resume       resumeCmd       `cmd:"" group:"Change" help:"Resume what was paused."`
	Replay       replayCmd       `cmd:"" group:"Change" help:"Give past events to one service."`
	Destinations destinationsCmd `cmd:"" group:"Change" help:"List the outbox's destinations, or take one away."`
	Queues       queuesCmd       `cmd:"" group:"Change" help:"Mend pgmq's queues, or release that of a retired service."`

	Dead     asideCmd `cmd:"" group:"Set aside" set:"entries=dead letters" help:"Messages that a consumer gave up on."`
	Unrouted asideCmd `cmd:"" group:"Set aside" set:"entries=unrouted messages" help:"Messages whose topic nobody has subscribed to."`
	Parked   asideCmd `cmd:"" group:"Set aside" set:"entries=parked rows" help:"Outbox rows that a destination refused. Each holds back its key."`
	Kept     asideCmd `cmd:"" group:"Set aside" set:"entries=kept intents" help:"Commands that ran out of attempts."`
}

type globals struct {
	DatabaseURL string  `env:"DATABASE_URL" placeholder:"URL" help:"The Postgres database."`
	Config      given   `placeholder:"FILE" help:"A service's YAML or JSON config. PGMILL_* variables override it."`
	Schema      []given `placeholder:"NAME" sep:"none" help:"A schema of pgmill's to work on. Repeat it for several."`
	JSON        bool    `help:"Print JSON."`
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	var keyboard io.Reader
	if term.IsTerminal(int(os.Stdin.Fd())) {
		keyboard = os.Stdin
	}
	os.Exit(run(ctx, os.Args[1:], newTerminal(keyboard, os.Stdout, os.Stderr)))
}

// run carries out a command line, and returns the exit code.
func run(ctx context.Context, args []string, con *terminal) int {
	if len(args) == 0 {
		args = []string{"--help"}
	}
	var line cli
	var helped bool
	parser := kong.Must(&line, kong.Name("pgmill"), kong.Description(description), kong.Vars{"version": version()},
		kong.Writers(con.out, con.log), kong.Exit(func(int) { helped = true }),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true, FlagsLast: true}))
	command, err := parser.Parse(args)
	if helped {
		return 0
	}
	if err != nil {
		return report(ctx, con, usage("%v; see pgmill --help", err))
	}
	con.json = line.JSON
	e, err := newEnv(line.globals, con)
	if err != nil {
		return report(ctx, con, err)
	}
	defer e.close()
	command.BindTo(ctx, (*context.Context)(nil))
	noun, _, _ := strings.Cut(command.Command(), " ")
	err = command.Run(e, kindNamed(noun))
	return report(ctx, con, cmp.Or(err, con.out.failure()))
}

func report(ctx context.Context, con *terminal, err error) int {
	if err == nil {
		return 0
	}
	// The library's errors carry the name already. Once indented, a line of
	// foreign text cannot pass for one of the command's.
	// pgx gives each try at connecting a line, which starts with a tab.
	lines := strings.Split(strings.NewReplacer("pgmill: ", "", "admin: ", "", "\n\t", "\n").Replace(err.Error()), "\n")
	con.note("pgmill: %s", strings.Join(slices.Compact(lines), "\n  "))
	switch {
	case ctx.Err() != nil:
		return exitInterrupted
	case errors.Is(err, pgmill.ErrConfig), errors.As(err, new(usageError)):
		return exitUsage
	}
	return exitFailed
}

type usageError struct{ error }

func usage(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return "pgmill " + info.Main.Version
	}
	return "pgmill"
}
