//go:build cgo

package ep_test

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

const (
	intoGPU  = "rows land in its GPU's memory"
	intoHost = "rows land in its host memory"
)

// onNIC runs a test on a GPU, with a cluster that nobody has joined yet.
func onNIC(t *testing.T, config ep.Config, ranks int, test func(*testing.T, *cluster, *nic)) {
	t.Helper()
	onBackends(t, []string{"device/direct"}, func(t *testing.T, b backend) {
		skipWithoutGPUDirect(t)
		c := newCluster(t, b, config, ranks)
		test(t, c, c.transport.(*nic))
	})
}

func skipWithoutGPUDirect(t *testing.T) {
	driver, err := launcher.Load(internalKey)
	require.NoError(t, err)
	gpu, err := driver.Open(0)
	require.NoError(t, err)
	defer gpu.Close()
	memory, err := gpu.CreateForNIC(1)
	require.NoError(t, err)
	require.NoError(t, memory.Close())
	if !simulated && (!memory.ForNIC || !gpu.OrdersRemoteWrites && !gpu.CanFlushRemoteWrites) {
		t.Skip("the driver has no GPUDirect RDMA")
	}
}

// rowPaths counts the bytes of steps that leave GPU memory, and those that land there.
type rowPaths struct{ fromGPU, toGPU atomic.Int64 }

func (r *rowPaths) note(p *put) {
	for _, s := range p.pieces {
		if p.word != wire.Probed && p.fromGPU {
			r.fromGPU.Add(int64(len(s.bytes)))
		}
		if p.word != wire.Probed && s.toGPU {
			r.toGPU.Add(int64(len(s.bytes)))
		}
	}
}

func TestAfterASelfTestRowsGoFromOneGPUsMemoryToTheOthers(t *testing.T) {
	for _, mode := range []ep.CombineMode{ep.Exact, ep.Local} {
		config := small
		config.Combine = mode
		onNIC(t, config, 3, func(t *testing.T, c *cluster, n *nic) {
			var paths rowPaths
			n.before = func(p *put) bool { paths.note(p); return true }
			c.open(0, 1, 2)
			c.rounds(3)
			c.requireWay(0, 1, "inproc-direct", "a probe from this rank's GPU has arrived whole", intoGPU)
			require.Positive(t, paths.toGPU.Load())
			require.Equal(t, paths.fromGPU.Load(), paths.toGPU.Load())

			size, err := ep.SizeOf(config, 3)
			require.NoError(t, err)
			require.Equal(t, size.Window+2*size.Inbox, c.registered(0))
		})
	}
}

func (c *cluster) registered(rank int) int {
	stats, err := c.ranks[rank].group.Stats()
	require.NoError(c.t, err)
	return stats.RegisteredBytes
}

func TestEachEndOfAPutIsOnAGPUIfItCanBe(t *testing.T) {
	onNIC(t, roomy, 4, func(t *testing.T, c *cluster, _ *nic) {
		c.backend.devices = []opener{
			openerOn(0, cuda.Config{}), nil, openerOn(0, cuda.Config{Window: cuda.HostWindow}), openerOn(0, cuda.Config{HostInboxes: true}),
		}
		c.open(0, 1, 2, 3)
		c.rounds(2)
		require.NotContains(t, c.requireWay(0, 1, "inproc-direct").Reason, "rows land")
		c.requireWay(1, 0, "inproc", intoGPU)
		c.requireWay(2, 0, "inproc", intoGPU)
		c.requireWay(0, 3, "inproc-direct", intoHost+", since it was asked to keep its inboxes there")
		c.requireWay(3, 0, "inproc-direct", intoGPU)
	})
}

func TestAFailedSelfTestFallsBackToHostMemoryWithTheReason(t *testing.T) {
	toGPU := func(s piece) bool { return s.toGPU }
	flip := func(s piece) { s.bytes[len(s.bytes)-1] ^= 1 }
	for name, want := range map[string]struct {
		fault       func(*put) bool // of everything that rank 0 sends
		way, reason string
		keeps       int // trial inboxes that stay registered at rank 1
	}{
		"wrong bytes into a GPU": {func(p *put) bool {
			if i := slices.IndexFunc(p.pieces, toGPU); i >= 0 {
				flip(p.pieces[i])
			}
			return true
		}, "inproc-direct", intoHost + ", since a kernel found the probe of a self-test wrong or missing", 0},
		"no bytes into a GPU": {func(p *put) bool {
			p.pieces = slices.DeleteFunc(p.pieces, toGPU)
			return true
		}, "inproc-direct", intoHost + ", since a kernel found the probe of a self-test wrong or missing", 0},
		"wrong bytes from a GPU": {func(p *put) bool {
			if p.fromGPU && len(p.pieces) > 0 {
				flip(p.pieces[0])
			}
			return true
		}, "inproc-staged", "the probe of a self-test arrived wrong: GPUDirect RDMA needs", 0},
		"nothing from a GPU": {func(p *put) bool { return !p.fromGPU }, "inproc-staged", "the probe of a self-test did not arrive in time", 1},
	} {
		t.Run(name, func(t *testing.T) {
			onNIC(t, small, 2, func(t *testing.T, c *cluster, n *nic) {
				n.before = func(p *put) bool { return p.from != 0 || want.fault(p) }
				c.open(0, 1)
				c.rounds(2)
				c.requireWay(0, 1, want.way, want.reason)
				c.requireWay(1, 0, "inproc-direct", intoGPU)
				size, err := ep.SizeOf(small, 2)
				require.NoError(t, err)
				require.Equal(t, size.Window+(1+want.keeps)*size.Inbox, c.registered(1))
			})
		})
	}
}

func TestMemoryThatCannotBeRegisteredIsStagedWithTheReason(t *testing.T) {
	onNIC(t, small, 2, func(t *testing.T, c *cluster, n *nic) {
		n.refusal = errors.New("no NIC took it")
		c.open(0, 1)
		c.rounds(1)
		c.requireWay(0, 1, "inproc-staged", "; no NIC took it; "+intoHost+", since no NIC took it")
	})
}

func TestATransportThatCannotSendFromAGPUSaysWhy(t *testing.T) {
	onNIC(t, small, 2, func(t *testing.T, c *cluster, n *nic) {
		n.unable = errors.New("its puts are emulated")
		c.open(0, 1)
		c.requireWay(0, 1, "inproc-staged", "the transport cannot send from GPU memory: its puts are emulated")
	})
}

func TestASelfTestThatLosesADemandedWayRefusesThePeer(t *testing.T) {
	config := small
	config.Ways = []string{"inproc-direct"}
	onNIC(t, config, 2, func(t *testing.T, c *cluster, n *nic) {
		n.before = func(p *put) bool {
			if p.from == 1 {
				p.pieces = nil
			}
			return true
		}
		c.members = sequence(2)
		c.add(c.members...)
		c.each(func(r *rank) {
			err := r.join(c.members)
			require.ErrorIs(r, err, channels.ErrMismatch)
			require.ErrorContains(r, err, "rank 1 accepts only the way inproc-direct, but its way to rank 0 would be inproc-staged")
		})
	})
}

func TestASelfTestThatBreaksTheChannelIsNamedInTheError(t *testing.T) {
	onNIC(t, small, 2, func(t *testing.T, c *cluster, n *nic) {
		n.before = func(p *put) bool {
			p.failure = errors.New("remote access error")
			return true
		}
		c.members = sequence(2)
		c.add(c.members...)
		c.each(func(r *rank) {
			err := r.join(c.members)
			require.ErrorIs(r, err, channels.ErrGone)
			require.ErrorContains(r, err, "during a self-test of GPUDirect RDMA")
		})
	})
}

func TestALinkThatSpoilsBytesFromHostMemoryIsRefused(t *testing.T) {
	onNIC(t, small, 2, func(t *testing.T, c *cluster, n *nic) {
		n.before = func(p *put) bool {
			if !p.fromGPU {
				p.pieces = nil
			}
			return true
		}
		c.backend.devices, c.members = append(c.backend.devices[:1:1], nil), sequence(2)
		c.add(c.members...)
		c.each(func(r *rank) {
			if err := r.join(c.members); r.number == 0 {
				require.ErrorContains(r, err, "the bytes that rank 1 sent to rank 0 in a self-test arrived wrong")
			} else {
				require.Error(r, err)
			}
		})
	})
}

func TestInboxesOnAGPUOutlastAKillAndAnAgreement(t *testing.T) {
	onNIC(t, roomy, 3, func(t *testing.T, c *cluster, n *nic) {
		c.open(0, 1, 2)
		c.rounds(1)
		l := fanned(c)
		n.Kill(2)
		c.members = []int{0, 1}
		c.each(func(r *rank) { r.requireLoss(r.attempt(l), channels.ErrGone, 2) })
		c.each(func(r *rank) {
			_, err := r.group.Agree(r.ctx)
			require.NoError(r, err)
		})
		c.admit(2)
		c.rounds(1)
		c.requireWay(0, 1, "inproc-direct", intoGPU)
		c.requireWay(2, 0, "inproc-direct", intoGPU)
	})
}

func TestAStepIsWholeThoughItsPeerLeavesStraightAfterSignalling(t *testing.T) {
	onNIC(t, small, 2, func(t *testing.T, c *cluster, _ *nic) {
		c.backend.devices = append(c.backend.devices[:1:1], nil)
		c.open(0, 1)
		l := c.layer()
		c.each(func(r *rank) {
			f := r.newFlight(l)
			require.NoError(r, f.do(sendDispatch, receiveDispatch, sendCombine))
			if r.number == 1 {
				time.Sleep(50 * time.Millisecond) // so that the other's proxy naps
				require.NoError(r, errors.Join(f.do(receiveCombine), r.mesh.Close()))
				return
			}
			require.NoError(r, f.do(receiveCombine))
		})
	})
}
