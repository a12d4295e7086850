package mesh_test

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// faulty is a driver on a network that is set up wrongly.
type faulty struct {
	link.Driver
	unready error
	connect func(context.Context) error
}

func (f faulty) CheckReady() error { return f.unready }
func (f faulty) Advice() string    { return "check the cable" }

func (f faulty) Connect(ctx context.Context, rank int, address []byte, broken func(error)) (link.Link, error) {
	if f.connect != nil {
		return nil, f.connect(ctx)
	}
	return f.Driver.Connect(ctx, rank, address, broken)
}

func stall(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestBothRanksNameTheCauseWhenChannelsDoNotOpen(t *testing.T) {
	for name, c := range map[string]struct {
		drivers [2]faulty
		timeout time.Duration
		want    string
	}{
		"both stall":     {[2]faulty{{connect: stall}, {connect: stall}}, time.Second, "its channels did not open: check the cable"},
		"one stalls":     {[2]faulty{{}, {connect: stall}}, time.Second, "its channels did not open: check the cable"},
		"one fails":      {[2]faulty{{connect: func(context.Context) error { return errors.New("no queue") }}, {}}, time.Second, "no queue"},
		"0 is not ready": {[2]faulty{{unready: errors.New("no room")}, {}}, time.Hour, "rank 0 cannot connect: no room"},
		"1 is not ready": {[2]faulty{{}, {unready: errors.New("no room")}}, time.Hour, "rank 1 cannot connect: no room"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			network, store := &inproc.Network{}, rendezvous.Memory()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			var both sync.WaitGroup
			for rank, driver := range c.drivers {
				var err error
				driver.Driver, err = network.NewDriver(link.Options{Rank: rank})
				require.NoError(t, err)
				both.Go(func() {
					_, err := mesh.Open(ctx, mesh.Config{
						Rank: rank, MaxRanks: 2, Members: []int{0, 1}, Store: store, Timeout: c.timeout, Logger: slog.New(slog.DiscardHandler),
					}, driver)
					assert.ErrorContains(t, err, c.want, "rank %d", rank)
					assert.NotErrorIs(t, err, mesh.ErrMismatch, "rank %d", rank)
				})
			}
			both.Wait()
		})
	}
}
