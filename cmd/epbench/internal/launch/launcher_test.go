package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

var echo = NewRole("echo", func(ctx context.Context, parent *Parent) error {
	for {
		var word string
		switch err := parent.Receive(ctx, &word); {
		case err != nil || word == "finish":
			return err
		case word == "refuse":
			return usage.Errorf("rank %d refuses", parent.Rank)
		}
		if err := parent.Send(fmt.Sprint(word, parent.Rank)); err != nil {
			return err
		}
	}
})

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == Command {
		if Serve(os.Args[2:]) != nil {
			os.Exit(1)
		}
		return
	}
	m.Run()
}

func TestRanksAreStartedKilledAndReplaced(t *testing.T) {
	for _, inProcess := range []bool{false, true} {
		t.Run(fmt.Sprint("inProcess=", inProcess), func(t *testing.T) {
			temporary := t.TempDir()
			t.Setenv("TMPDIR", temporary)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			launcher, err := NewLauncher(inProcess)
			require.NoError(t, err)
			defer launcher.Close(0)
			end := func(p *Process, word string) error { return errors.Join(p.Send(word), p.Receive(ctx, nil)) }
			start := func(rank int) *Process {
				p, err := launcher.Start(echo, rank)
				require.NoError(t, err)
				var answer string
				require.NoError(t, errors.Join(p.Send("rank "), p.Receive(ctx, &answer)))
				require.Equal(t, fmt.Sprint("rank ", rank), answer)
				return p
			}

			first := start(3)
			first.Kill()
			assert.ErrorContains(t, first.Receive(ctx, nil), "rank 3")
			err = end(start(3), "refuse")
			assert.EqualError(t, err, "rank 3 refuses")
			assert.True(t, usage.Is(err))
			assert.ErrorIs(t, end(start(4), "finish"), ErrFinished)

			last := start(5)
			assert.Equal(t, inProcess, last.Signal(syscall.SIGSTOP) != nil)
			launcher.Close(time.Millisecond)
			<-last.Ended()
			left, err := os.ReadDir(temporary)
			require.NoError(t, err)
			assert.Empty(t, left)
		})
	}
}
