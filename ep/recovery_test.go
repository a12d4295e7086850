package ep_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// recoveryBackends are a CPU and a GPU that read their peers in place, and two that are sent copies.
var recoveryBackends = []string{"cpu/inproc", "cpu/copy", "device/inproc", "host/copy"}

// Rank 3 dies having signalled only rank 2, which gets a step ahead. Inside Agree, rank 2's messages stop reaching
// rank 1 while they still reach rank 0, and then it dies too.
func TestSurvivorsPairTheSameLayersWhenARankThatIsAheadDiesInAgree(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "host/copy"}, func(t *testing.T, b backend) {
		stride := 1
		if b.onGPU() || short() {
			stride = 4
		}
		run, wait := subtests(t, b, 4)
		defer wait()
		for messages := 0; messages <= 2*9; messages += stride {
			run(fmt.Sprint("after ", messages), func(t *testing.T) { dieAStepAhead(newCluster(t, b, roomy, 4), messages) })
		}
	})
}

func dieAStepAhead(c *cluster, messages int) {
	var agreeing atomic.Bool
	var written atomic.Int64
	killed := make(chan struct{})
	die := sync.OnceFunc(func() {
		c.network().Cut(2, 1)
		time.AfterFunc(20*time.Millisecond, func() {
			c.network().Kill(2)
			close(killed)
		})
	})
	c.prepare = func(r *rank, config *channels.Config, _ *ep.Config) {
		config.Transport = tap{config.Transport, func(message []byte) []byte {
			if r.number == 2 && agreeing.Load() && written.Add(int64(bytes.Count(message, []byte("ep/")))) > int64(messages) {
				die()
			}
			return message
		}}
	}
	c.open(0, 1, 2, 3)
	c.rounds(1)
	layers := []*layer{fanned(c), fanned(c), fanned(c)}

	flights := make([]*flight, 4)
	c.each(func(r *rank) {
		flights[r.number] = r.newFlight(layers[0])
		require.NoError(r, flights[r.number].do(sendDispatch, receiveDispatch))
	})
	c.network().Cut(3, 0)
	c.network().Cut(3, 1)
	c.each(func(r *rank) { require.NoError(r, flights[r.number].do(sendCombine)) })
	c.on([]int{2}, func(r *rank) { require.NoError(r, flights[2].do(receiveCombine)) })
	c.network().Kill(3)

	histories := make([][]int, 2)
	c.on([]int{0, 1, 2}, func(r *rank) {
		if r.number == 2 {
			require.ErrorIs(r, r.attempt(layers[1]), ep.ErrAgreeing)
			agreeing.Store(true)
			_, _ = r.group.Agree(r.ctx)
			die()
			return
		}
		var table ep.Table
		err := flights[r.number].do(receiveCombine)
		for next := 1; err != nil || next < len(layers); next++ {
			if err != nil {
				agreement, err := r.group.Agree(r.ctx)
				require.NoError(r, err)
				require.Subset(r, agreement.Ranks, []int{0, 1})
				next, table = next-agreement.Repeat, ep.SpreadTable(roomy.Experts, agreement.Ranks, 1)
				require.GreaterOrEqual(r, next, 0, "it goes back to a step that was whole everywhere")
				require.NoError(r, r.group.Placement().Set(table, r.stream))
				<-killed
			}
			require.Less(r, len(histories[r.number]), 10, "it does not end")
			histories[r.number] = append(histories[r.number], next)
			l := *layers[next]
			l.table = table
			err = r.attempt(&l)
		}
	})
	require.Equal(c.t, histories[0], histories[1])
}

// slowNetwork is a transport on which what has been sent takes until a given time to leave, little by little.
type slowNetwork struct {
	channels.Transport
	until *atomic.Pointer[time.Time]
}

type slowDriver struct {
	link.Driver
	until *atomic.Pointer[time.Time]
}

type slowLink struct {
	link.Link
	until *atomic.Pointer[time.Time]
}

type slowSender struct {
	link.Sender
	until *atomic.Pointer[time.Time]
}

func (n slowNetwork) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := n.Transport.NewDriver(options)
	return slowDriver{driver, n.until}, err
}

func (d slowDriver) Connect(ctx context.Context, rank int, address []byte, broken func(error)) (link.Link, error) {
	l, err := d.Driver.Connect(ctx, rank, address, broken)
	return slowLink{l, d.until}, err
}

func (l slowLink) OpenSender(inbox []byte) (link.Sender, error) {
	sender, err := l.Link.OpenSender(inbox)
	return slowSender{sender, l.until}, err
}

func (l slowLink) ChannelBytes() []uint64 { return []uint64{uint64(time.Now().UnixMilli() / 100)} }

func (s slowSender) Idle() bool { return s.until.Load() == nil || time.Now().After(*s.until.Load()) }

func TestAgreeWaitsForRowsThatAreStillLeaving(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "host/copy"}, func(t *testing.T, b backend) {
		t.Parallel()
		c := newCluster(t, b, small, 2)
		var until atomic.Pointer[time.Time]
		c.prepare = func(r *rank, config *channels.Config, _ *ep.Config) {
			if r.number == 0 {
				config.Transport = slowNetwork{config.Transport, &until}
			}
		}
		c.open(0, 1)
		l := fanned(c)
		c.each(func(r *rank) {
			if r.number == 0 {
				require.ErrorIs(r, r.attempt(l), ep.ErrAgreeing)
				c.setTimeout(brief)
				until.Store(new(time.Now().Add(3 * brief / 2)))
			}
			agreement, err := r.group.Agree(r.ctx)
			require.NoError(r, err)
			require.Equal(r, c.members, agreement.Ranks)
			require.Equal(r, c.members, r.group.Active())
		})
		c.setTimeout(longTimeout)
		c.rounds(1)
	})
}

func TestARankThatWaitsInP2PHearsOfAgree(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		t.Parallel()
		c := start(t, b, small, 3)
		c.setTimeout(2 * brief)
		c.each(func(r *rank) {
			endpoint, err := p2p.Open(r.mesh, p2p.Config{StagingBytes: 4 << 20})
			require.NoError(r, err)
			switch r.number {
			case 1:
				require.ErrorIs(r, endpoint.Irecv(0, 0, p2p.Host(make([]byte, 8))).Wait(r.ctx), ep.ErrAgreeing)
			case 2:
				ring := p2p.Ring{Ranks: []int{0, 2}, BucketBytes: 4096}
				require.ErrorIs(r, endpoint.ReceiveBroadcast(r.ctx, ring, func(p2p.Piece) error { return nil }), ep.ErrAgreeing)
			}
			agreement, err := r.group.Agree(r.ctx)
			require.NoError(r, err)
			require.Equal(r, c.members, agreement.Ranks)

			// After the agreement a message can wait again.
			ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
			defer cancel()
			require.ErrorIs(r, endpoint.Irecv((r.number+1)%3, 1, p2p.Host(nil)).Wait(ctx), context.DeadlineExceeded)
		})
	})
}

func TestASecondGroupThatFailsToOpenLeavesTheFirstAlone(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		t.Parallel()
		c := start(t, b, small, 2)
		open := func(ctx context.Context, r *rank) error {
			second := small
			if second.Name = "second"; r.gpu != nil {
				second.Device = r.gpu
			}
			_, err := ep.Open(ctx, r.mesh, second)
			return err
		}
		c.on([]int{0}, func(r *rank) {
			ctx, cancel := context.WithTimeout(r.ctx, 300*time.Millisecond)
			defer cancel()
			require.ErrorIs(r, open(ctx, r), context.DeadlineExceeded)
		})
		c.rounds(1)

		c.setTimeout(brief)
		c.on([]int{1}, func(r *rank) { require.ErrorIs(r, open(r.ctx, r), channels.ErrTimeout) })
		c.setTimeout(longTimeout)
		c.rounds(1)
		c.each(func(r *rank) { require.NoError(r, open(r.ctx, r)) })
	})
}

// play makes the moves of two steps, and returns how they ended.
func (r *rank) play(layers [2]*layer, order []move, before func(move)) error {
	flights := [2]*flight{r.newFlight(layers[0]), r.newFlight(layers[1])}
	for _, m := range order {
		before(m)
		_ = flights[m.step].do(m.half) // the flight keeps it
	}
	return errors.Join(flights[0].err, flights[1].err)
}

func TestRanksWhoseCallsDifferAreToldAndNobodyIsDropped(t *testing.T) {
	onBackends(t, recoveryBackends, func(t *testing.T, b backend) {
		t.Parallel()
		c := start(t, b, small, 3)
		for _, odd := range []string{"Barrier", "a second step"} {
			layers := [2]*layer{fanned(c), fanned(c)}
			c.each(func(r *rank) {
				var err error
				switch {
				case r.number == 0 && odd == "Barrier":
					err = r.group.Barrier(r.ctx)
				case r.number == 0:
					err = r.play(layers, inTurn, func(move) {})
				default:
					err = r.play(layers, overlapped, func(move) {})
				}
				require.ErrorIs(r, err, channels.ErrMismatch)
				require.ErrorContains(r, err, "the calls of two ranks differ")
				require.ErrorContains(r, err, odd)
			})
			agreements := c.agree(c.members, c.members)
			require.Equal(t, 2, agreements[1].Repeat)
			c.rounds(1)
		}
	})
}

func TestARankThatIsOnlySlowIsNotToldThatItsCallsDiffer(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "device/inproc"}, func(t *testing.T, b backend) {
		t.Parallel()
		c := start(t, b, small, 3)
		c.setTimeout(2 * brief) // ranks compare their calls after an eighth of it
		layers := [2]*layer{c.layer(), c.layer()}
		c.each(func(r *rank) {
			require.NoError(r, r.play(layers, overlapped, func(m move) {
				if m == (move{1, sendDispatch}) && r.number == 0 || m == (move{1, sendCombine}) && r.number == 1 {
					time.Sleep(brief / 2)
				}
			}))
			require.NoError(r, r.group.Barrier(r.ctx))
		})
	})
}

func TestAnActivationGivesWayToAMemberThatIsAgreeing(t *testing.T) {
	onBackends(t, []string{"cpu/inproc", "device/inproc"}, func(t *testing.T, b backend) {
		c := newCluster(t, b, small, 3)
		c.open(1, 2)
		newcomer := &fuse{what: kill, messages: 1000} // it only counts
		newcomer.lay(c, 0, 0)
		newcomer.lit.Store(true)
		c.add(0)
		c.on(sequence(3), func(r *rank) {
			if r.number == 0 {
				require.ErrorIs(r, r.join(sequence(3)), ep.ErrAgreeing)
				return
			}
			if r.number == 1 {
				// It fails unless the newcomer is quick enough to take this rank alone.
				if err := r.group.Activate(r.ctx, 0); err != nil {
					r.requireLoss(err, ep.ErrAgreeing, 0)
				}
			} else { // until the newcomer has made two offers, and answered rank 1's
				require.Eventually(r, func() bool { return newcomer.victims.Load() >= 3 }, longTimeout, time.Millisecond)
			}
			_, err := r.group.Agree(r.ctx)
			require.NoError(r, err)
		})
		c.settle([]int{1, 2})
		require.NoError(t, c.ranks[0].mesh.Close())
		c.admit(0)
		c.rounds(1)
	})
}

func TestOnlyTheSideWithAQuorumServes(t *testing.T) {
	onBackends(t, []string{"cpu/copy", "host/copy"}, func(t *testing.T, b backend) {
		config := roomy
		config.Quorum = 3
		c, few, many := start(t, b, config, 5), []int{0, 1}, []int{2, 3, 4}
		partition := func(set func(a, b int)) {
			for _, a := range few {
				for _, b := range many {
					set(a, b)
				}
			}
		}
		partition(c.network().Cut)
		partition(func(a, b int) { _, _ = c.ranks[a].mesh.Disconnect(b), c.ranks[b].mesh.Disconnect(a) })
		l := c.layer()
		c.on(few, func(r *rank) {
			agreement, err := r.group.Agree(r.ctx)
			require.Equal(r, few, agreement.Ranks)
			require.ErrorIs(r, err, ep.ErrNoQuorum)
			require.ErrorContains(r, err, "only ranks [0 1] are left on this side, but Quorum is 3")
			_, err = r.group.Dispatch(r.ctx, r.newFlight(l).batch)
			require.ErrorIs(r, err, ep.ErrNoQuorum)
		})
		c.members = many
		c.agree(many, many)
		c.place(ep.SpreadTable(config.Experts, many, 1))
		c.rounds(1)

		partition(c.network().Mend)
		c.members = sequence(5)
		c.each(func(r *rank) { require.NoError(r, r.group.Activate(r.ctx, c.members...)) })
		c.place(ep.SpreadTable(config.Experts, c.members, 1))
		c.rounds(1)
	})
}

func TestAGroupDoesNotOpenWithoutItsQuorum(t *testing.T) {
	c, config := start(t, plainBackend(), small, 1), small
	config.Name, config.Quorum = "second", 2
	_, err := ep.Open(c.ctx, c.ranks[0].mesh, config)
	require.ErrorIs(t, err, ep.ErrBadInput)
	require.ErrorContains(t, err, "Quorum is 2 but the group starts with 1 ranks")
}
