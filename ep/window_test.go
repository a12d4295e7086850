package ep_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/wire"
)

// startWithGlass starts two ranks, of which rank 1 is on the CPU that it returns.
func startWithGlass(t *testing.T, b backend, config ep.Config) (*cluster, *glassCPU) {
	c, glass := newCluster(t, b, config, 2), &glassCPU{before: func(half) {}}
	c.prepare = func(r *rank, _ *channels.Config, config *ep.Config) {
		if r.number == 1 {
			config.Device = glass
		}
	}
	c.open(0, 1)
	return c, glass
}

func TestARankThatIsOvertakenWhileReadingReportsIt(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/shm", "mixed/inproc"}, func(t *testing.T, b backend) {
		for _, mode := range []ep.CombineMode{ep.Exact, ep.Local} {
			for _, held := range []half{receiveDispatch, receiveCombine} {
				t.Run(fmt.Sprintf("%v/half %d", mode, held), func(t *testing.T) {
					config := small
					config.Combine = mode
					c, glass := startWithGlass(t, b, config)
					first, later := fanned(c), fanned(c)
					first.inputs[1].add = addInPlace

					overtaken := make(chan struct{})
					glass.before = func(h half) {
						if h == held {
							c.setTimeout(b.instant())
							<-overtaken
						}
					}
					c.each(func(r *rank) {
						if r.number == 1 {
							err := r.attempt(first)
							r.requireLoss(err, channels.ErrDropped, 0)
							require.NotErrorIs(r, err, channels.ErrMismatch)
							return
						}
						defer close(overtaken)
						if err := r.attempt(first); held == receiveCombine {
							require.NoError(r, err)
						}
						r.requireLoss(r.attempt(later), channels.ErrTimeout, 1)
					})
				})
			}
		}
	})
}

func TestACorruptOutboxHarmsNoOtherRanksRows(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "mixed/inproc"}, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{Alignment: 2}, {Layout: ep.Batched, Combine: ep.Local}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens, config.Wire = 4, 5, 16, 4, ep.FP8
			c, glass := startWithGlass(t, b, config)
			outbox, random := glass.Layout.Area[0].Outbox, rand.New(rand.NewPCG(1, 2))
			header := wire.At[wire.Header](glass.Window, outbox)
			routes := wire.Slice[wire.Route](glass.Window, outbox+glass.Layout.RoutesAt, config.MaxTokens*config.TopK)
			fill := func(route func(slot int) wire.Route) {
				for i := range routes {
					routes[i] = route(i % config.TopK)
				}
			}
			spoilers := []func(){
				func() { header.Tokens = 5 },
				func() { header.Tokens = 1<<32 - 1 },
				func() { fill(func(slot int) wire.Route { return wire.NewRoute(0, 2).WithSlot(slot) }) },
				func() { fill(func(slot int) wire.Route { return wire.NewRoute(0, 1<<15-1).WithSlot(slot) }) },
				func() { fill(func(slot int) wire.Route { return wire.NewRoute(0, 0).WithSlot(slot) }) }, // too many rows
				func() { fill(func(int) wire.Route { return wire.NewRoute(0, 1).WithSlot(63) }) },
				func() { fill(func(int) wire.Route { return wire.Route(random.Uint32()) }) },
			}
			for range 10 {
				spoilers = append(spoilers, func() {
					fill(func(int) wire.Route { return wire.NewRoute(random.IntN(2), random.IntN(3)).WithSlot(random.IntN(6)) })
				})
			}
			for i, spoil := range spoilers {
				l := c.layer().route(func(_, token, slot int) int { return (token/3*2 + slot%2) % 4 })
				l.troubled, l.inputs[1].abandon = true, receiveDispatch
				flights := make([]*flight, 2)
				c.each(func(r *rank) {
					flights[r.number] = r.newFlight(l)
					require.NoError(r, flights[r.number].do(sendDispatch))
				})
				spoil()
				c.each(func(r *rank) {
					if err := flights[r.number].do(wholeStep[1:]...); r.number == 0 && i < 4 {
						r.requireLoss(err, channels.ErrMismatch, 1)
					} else if r.number == 0 {
						require.Contains(r, r.partial(err).Ranks, 1)
					}
				})
			}
			c.rounds(1)
			c.close()
		}
	})
}

func TestRowNumbersOutOfRangeAreLostSlots(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "mixed/inproc"}, func(t *testing.T, b backend) {
		c, glass := startWithGlass(t, b, small)
		for _, row := range []int32{-1, -1 << 31, int32(glass.Layout.Capacity), 1<<31 - 1} {
			l := fanned(c)
			c.each(func(r *rank) {
				f := r.newFlight(l)
				require.NoError(r, f.do(sendDispatch, receiveDispatch))
				if r.number == 0 {
					require.Equal(r, []int{1}, r.partial(f.do(receiveCombine)).Ranks)
					return
				}
				rows := wire.Slice[int32](glass.Window, glass.Layout.SlotRowsAt(0, 0), small.MaxTokens*small.TopK)
				for i := range rows {
					rows[i] = row
				}
				require.NoError(r, f.do(receiveCombine))
			})
		}
	})
}
