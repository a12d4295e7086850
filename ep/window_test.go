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
	c.prepare = func(r *rank, meshConfig *channels.Config, config *ep.Config) {
		if r.number == 1 {
			config.Device, meshConfig.Transport = glass, glassTransport{meshConfig.Transport, glass}
		}
	}
	c.open(0, 1)
	return c, glass
}

func TestARankThatIsOvertakenWhileReadingReportsIt(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "cpu/shm", "mixed/inproc", "grid-mixed/inproc"}, func(t *testing.T, b backend) {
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
							f := r.newFlight(first)
							glass.y = f.y
							err := f.do(wholeStep...)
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

func TestACorruptInboxHarmsNoOtherRanksRows(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "mixed/inproc", "grid-mixed/inproc"}, func(t *testing.T, b backend) {
		for _, config := range []ep.Config{{Alignment: 2}, {Layout: ep.Batched, Combine: ep.Local}} {
			config.Experts, config.TopK, config.Hidden, config.MaxTokens, config.Wire = 4, 5, 16, 4, ep.FP8
			c, glass := startWithGlass(t, b, config)
			inbox, area, random := glass.theirInbox(), glass.Layout.Area[0], rand.New(rand.NewPCG(1, 2))
			header, counts := wire.At[wire.Header](inbox, area.Header), wire.Slice[uint32](inbox, area.SentCounts, 2)
			record := func(i int) []wire.Target {
				return wire.Slice[wire.Target](inbox, glass.Layout.RecordAt(0, i), glass.Layout.RecordWords)
			}
			fill := func(target func() wire.Target) {
				for i := range config.MaxTokens * config.TopK {
					record(i / config.TopK)[1+i%config.TopK] = target()
				}
			}
			spoilers := []func(){
				func() { header.Records = 5 },
				func() { header.Records = 1<<32 - 1 },
				func() { header.Records = 0 }, // which its counts belie
				func() { counts[0] = 5 },
				func() { counts[0], counts[1] = 1<<31, 1<<31 },
				func() { counts[1] = 0 },
				func() { record(1)[0] = 4 }, // the token
				func() { fill(func() wire.Target { return wire.NewTarget(2, 0) }) },
				func() { fill(func() wire.Target { return wire.NewTarget(1<<16-1, 0) }) },
				func() { fill(func() wire.Target { return wire.NewTarget(0, 3) }) },
				func() { fill(func() wire.Target { return wire.Target(random.Uint32()) }) },
			}
			noticed := len(spoilers)
			for range 10 {
				spoilers = append(spoilers, func() {
					header.Records, counts[0], counts[1] = 3+random.Uint32N(2), random.Uint32N(5), random.Uint32N(5)
					fill(func() wire.Target { return wire.NewTarget(random.IntN(2), random.IntN(3)) })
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
					if err := flights[r.number].do(wholeStep[1:]...); r.number == 0 && i < noticed {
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
	onBackends(t, []string{"cpu/inproc", "mixed/inproc", "grid-mixed/inproc"}, func(t *testing.T, b backend) {
		c, glass := startWithGlass(t, b, small)
		capacity := uint32(glass.Layout.Capacity)
		for _, run := range []wire.Run{{}, {First: capacity, Rows: 6}, {First: 1 << 31, Rows: 1 << 31}, {First: 1<<32 - 1, Rows: 1<<32 - 1}} {
			l := fanned(c)
			c.each(func(r *rank) {
				f := r.newFlight(l)
				require.NoError(r, f.do(sendDispatch, receiveDispatch))
				if r.number == 0 {
					require.Equal(r, []int{1}, r.partial(f.do(receiveCombine)).Ranks)
					return
				}
				runs := wire.Slice[wire.Run](glass.theirInbox(), glass.Layout.Area[0].Runs, small.Experts)
				for i := range runs {
					runs[i] = run
				}
				require.NoError(r, f.do(receiveCombine))
			})
		}
	})
}
