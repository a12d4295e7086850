package ep_test

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

// A fuse brings a mishap on a rank just before it writes a control message of its group or its transfers.
// A stopped process is cut from everyone.
type fuse struct {
	what     mishap
	messages int  // that pass first
	timed    bool // ranks find a cut by their timeouts, and else are told of it at once
	partly   bool // a victim that is killed goes on for a moment, in which all but the other rank hear it

	lit           atomic.Bool
	victims, rest atomic.Int64 // messages written since it was lit
	blow          func()
}

// lay must come before the ranks connect.
func (f *fuse) lay(c *cluster, victim, other int) {
	f.blow = sync.OnceFunc(func() {
		if f.partly {
			c.network().Cut(victim, other)
			time.AfterFunc(5*time.Millisecond, func() { c.network().Kill(victim) })
			return
		}
		if f.what == kill {
			c.network().Kill(victim)
			return
		}
		beyond := []int{other}
		if f.what == stop {
			beyond = without(sequence(c.maxRanks), victim)
		}
		for _, rank := range beyond {
			c.network().Cut(victim, rank)
		}
		if f.timed {
			c.setTimeout(brief)
			return
		}
		for _, rank := range beyond { // neither hears the other hang up
			_, _ = c.ranks[victim].mesh.Disconnect(rank), c.ranks[rank].mesh.Disconnect(victim)
		}
	})
	c.prepare = func(r *rank, config *channels.Config, _ *ep.Config) {
		config.Transport = tap{config.Transport, func(written []byte) []byte {
			switch messages := int64(bytes.Count(written, []byte("ep/")) + bytes.Count(written, []byte("p2p"))); {
			case !f.lit.Load():
			case r.number != victim:
				f.rest.Add(messages)
			case f.victims.Add(messages) > int64(f.messages):
				f.blow()
			}
			return written
		}}
	}
}

// atEveryMessage runs a subtest on four ranks for each mishap and each number of messages.
func atEveryMessage(t *testing.T, messages int, test func(*cluster, *fuse)) {
	onBackends(t, []string{"cpu/copy", "host/copy"}, func(t *testing.T, b backend) {
		stride := 1
		if b.onGPU() || short() {
			stride = 5
		}
		run, wait := subtests(t, b, 4)
		defer wait()
		try := func(f *fuse) {
			run(fmt.Sprintf("%s/after %d/timed %v", f.what, f.messages, f.timed), func(t *testing.T) { test(newCluster(t, b, roomy, 4), f) })
		}
		if stride == 1 {
			try(&fuse{what: stop, messages: 4, timed: true})
			try(&fuse{what: cut, messages: 5, timed: true})
		}
		for _, what := range []mishap{kill, stop, cut} {
			for n := 0; n <= messages; n += stride {
				try(&fuse{what: what, messages: n})
			}
		}
	})
}

// settle does what a serving loop would after a mishap, and holds that it ends with the given survivors.
func (c *cluster) settle(survivors []int) {
	c.t.Helper()
	var troubled atomic.Bool
	c.each(func(r *rank) {
		if r.group.Barrier(r.ctx) != nil || !slices.Equal(survivors, r.group.Active()) {
			troubled.Store(true)
		}
	})
	c.setTimeout(longTimeout)
	if troubled.Load() {
		c.agree(c.members, survivors)
	}
	c.members = survivors
	c.place(ep.SpreadTable(c.config.Experts, survivors, 1))
	c.rounds(1)
}

// To each of three peers a rank sends a notice, two votes, the decision, and five messages for the new session.
func TestSurvivorsAgreeWhateverBefallsARankDuringAgree(t *testing.T) {
	atEveryMessage(t, 3*9, func(c *cluster, f *fuse) {
		victim, other := f.messages%4, (f.messages+1+f.messages/4%3)%4
		f.lay(c, victim, other)
		c.open(0, 1, 2, 3)
		f.lit.Store(true)
		agreements, errs := make([]ep.Agreement, 4), make([]error, 4)
		c.each(func(r *rank) { agreements[r.number], errs[r.number] = r.group.Agree(r.ctx) })
		f.blow()

		if f.what == cut {
			victim = max(victim, other)
		}
		survivors := without(c.members, victim)
		for _, rank := range survivors {
			require.NoError(c.t, errs[rank])
			require.Equal(c.t, agreements[survivors[0]], agreements[rank])
			require.Subset(c.t, agreements[rank].Ranks, survivors)
		}
		if f.what != cut || errs[victim] != nil {
			c.members = survivors
		}
		c.settle(survivors)
	})
}

func TestTheGroupGoesOnWhateverBefallsANewcomerDuringActivate(t *testing.T) {
	atEveryMessage(t, 3*5, func(c *cluster, f *fuse) {
		f.lay(c, 3, f.messages%3)
		c.open(0, 1, 2)
		c.add(3)
		config, err := c.ranks[3].connect(sequence(4))
		require.NoError(c.t, err)
		f.lit.Store(true)
		c.on(sequence(4), func(r *rank) {
			if r.number == 3 { // a rank that had not yet found it would wait for its next incarnation
				require.Eventually(r, func() bool { return f.rest.Load() >= 3 }, longTimeout, time.Millisecond)
				r.group, _ = ep.Open(r.ctx, r.mesh, config)
			} else if err := r.group.Activate(r.ctx, 3); err != nil {
				require.Equal(r, []int{3}, r.partial(err).Ranks)
			}
		})
		f.blow()
		survivors := c.members
		if f.what == cut && c.ranks[3].group != nil {
			c.members = sequence(4)
		}
		c.settle(survivors)
	})
}
