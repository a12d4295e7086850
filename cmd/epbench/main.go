// Epbench measures and checks epmesh's dispatch and combine. Run "epbench help" for its subcommands.
//
// Results go to standard output, and everything else to standard error. The exit status is 0 for done and
// verified, 1 for failed or wrong, 2 for bad usage or bad input, and 3 where "diff --strict" cannot tell.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/diff"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// command is a subcommand. Each registers itself from its own file.
type command struct {
	name     string
	operands []string // their names; it takes exactly these
	summary  string
	details  string // for its own help, after the summary
	order    int    // in the list of subcommands
	// define adds the command's flags, and returns what runs once they are parsed.
	define func(flags *pflag.FlagSet) action
}

type action func(ctx context.Context, operands []string) error

var commands []command

func register(c command) {
	commands = append(commands, c)
	slices.SortStableFunc(commands, func(a, b command) int { return cmp.Compare(a.order, b.order) })
}

func main() {
	err := dispatch(os.Args[1:])
	if err == nil {
		return
	}
	notice("%s", strings.ReplaceAll(err.Error(), "\n", "; "))
	switch {
	case usage.Is(err):
		os.Exit(2)
	case errors.Is(err, diff.ErrCannotTell):
		os.Exit(3)
	}
	os.Exit(1)
}

func dispatch(args []string) error {
	switch {
	case len(args) == 0:
		listCommands(os.Stderr)
		return usage.Errorf("a subcommand is needed")
	case args[0] == launch.Command:
		return launch.Serve(args[1:])
	case args[0] == "help" && len(args) > 1:
		args = []string{args[1], "--help"}
	case slices.Contains([]string{"help", "--help", "-h"}, args[0]):
		listCommands(os.Stdout)
		return nil
	}
	var names []string
	for _, c := range commands {
		if names = append(names, c.name); c.name == args[0] {
			return c.execute(args[1:])
		}
	}
	return usage.Errorf("there is no subcommand %q: use one of %s", args[0], strings.Join(names, ", "))
}

func (c command) synopsis() string { return strings.Join(append([]string{c.name}, c.operands...), " ") }

func (c command) execute(args []string) error {
	flags := pflag.NewFlagSet(c.name, pflag.ContinueOnError)
	flags.SortFlags, flags.Usage = false, func() {}
	flags.SetOutput(io.Discard)
	act := c.define(flags)
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		fmt.Printf("usage: epbench %s [flags]\n\n%s.\n%s\nFlags:\n%s", c.synopsis(), c.summary, c.details, flags.FlagUsagesWrapped(110))
		return nil
	case err != nil:
		return usage.Errorf("%v (see epbench %s --help)", err, c.name)
	case flags.NArg() != len(c.operands):
		return usage.Errorf("usage: epbench %s [flags], but the operands are %q", c.synopsis(), flags.Args())
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A further signal ends the process at once, but not before it has had time to clean up.
	context.AfterFunc(ctx, func() { time.AfterFunc(3*time.Second, stop) })
	err := act(ctx, flags.Args())
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("stopped: %v", context.Cause(ctx))
	}
	return err
}

func listCommands(w io.Writer) {
	fmt.Fprint(w, "epbench measures and checks MoE dispatch and combine.\n\nusage: epbench SUBCOMMAND [flags]\n\n")
	for _, c := range commands {
		fmt.Fprintf(w, "  %-24s%s\n", c.synopsis(), c.summary)
	}
	fmt.Fprint(w, "\nSee epbench SUBCOMMAND --help. Exit status: 0 done and verified, 1 failed or wrong, 2 bad usage or input,\n"+
		"3 diff --strict cannot tell.\n")
}
