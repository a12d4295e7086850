package ucx

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

func needPorts(t *testing.T, n int) {
	if len(testPorts) < n {
		t.Skipf("this needs %d RDMA ports: run make test-rdma", n)
	}
}

// split gives a route an inbox whose head is its target, and returns the tail and a sender to both.
func (r *route) split(t *testing.T) (link.Region, *sender) {
	tail, err := r.back.driver.Alloc(testBytes)
	require.NoError(t, err)
	inbox, err := r.back.OpenSplitInbox(r.target, tail)
	require.NoError(t, err)
	o, err := r.link.OpenSender(inbox.Descriptor())
	require.NoError(t, err)
	t.Cleanup(func() {
		r.link.Close()
		o.Close()
		inbox.Close()
		tail.Close()
	})
	return tail, o.(*sender)
}

func TestASplitInboxIsOneToItsSenderAndItsSignalCoversBothParts(t *testing.T) {
	r := newRoute(t, Transport{Way: RMA, Workers: 2, Channels: 2})
	tail, o := r.split(t)
	r.fill(5)
	const across = 3*messageBytes + 7 // on each side of the seam
	spans := []link.Span{
		{From: 9, To: 2*testBytes - 100, Bytes: 100},
		{From: 1, To: testBytes - across, Bytes: 2 * across},
		{From: 3, To: 64, Bytes: 5},
	}
	want := make([]byte, 2*testBytes)
	for _, s := range spans {
		copy(want[s.To:], r.source.Bytes()[s.From:][:s.Bytes])
	}

	last := r.link.channels[3]
	last.held.Store(true)
	o.Send(r.source, spans, 1, 6)
	time.Sleep(20 * time.Millisecond) // for a signal that should not come
	require.Zero(t, r.signal(1))
	last.held.Store(false)
	require.Eventually(t, func() bool { return r.signal(1) == 6 }, timeout, 50*time.Microsecond)
	assert.True(t, bytes.Equal(want[64:], slices.Concat(r.target.Bytes(), tail.Bytes())[64:]))

	o.Send(r.source, []link.Span{{To: 2*testBytes - 1, Bytes: 2}}, 2, 1)
	assert.ErrorContains(t, *r.link.failure.Load(), "do not fit its inbox")
}

func TestASplitInboxIsRefusedWithoutPuts(t *testing.T) {
	r := newRoute(t, Transport{Way: TCP})
	_, err := r.back.OpenSplitInbox(r.target, r.target)
	require.ErrorContains(t, err, "needs puts")
	_, err = r.link.OpenSender(descriptor{Size: 64, Tail: &descriptor{Size: 64}}.encode())
	require.ErrorContains(t, err, "needs puts")
}

// arrivesUnaided sends while the receiver's workers are stopped, and reports whether the signal came meanwhile.
// Either way the sender's worker must go on turning, and everything must arrive in the end.
func (r *route) arrivesUnaided(t *testing.T, wait time.Duration) (came bool) {
	for _, w := range r.back.driver.workers {
		w.mu.Lock()
	}
	const size = 20 << 10
	r.fill(6)
	r.sender.Send(r.source, []link.Span{{From: 64, To: 64, Bytes: size}}, 1, 3)
	for start := time.Now(); !came && time.Since(start) < wait; time.Sleep(time.Millisecond) {
		for _, w := range r.link.driver.workers {
			w.lock()
			w.progress()
			w.unlock()
		}
		came = r.signal(1) == 3
	}
	for _, w := range r.back.driver.workers {
		w.mu.Unlock()
	}
	require.Eventually(t, func() bool { return r.signal(1) == 3 }, timeout, time.Millisecond)
	require.True(t, bytes.Equal(r.source.Bytes()[64:][:size], r.target.Bytes()[64:][:size]))
	return came
}

func TestPutsThatAreCalledNativeNeedNothingOfThePeer(t *testing.T) {
	r := newRoute(t, Transport{Way: RMA})
	if len(testPorts) > 0 {
		require.Regexp(t, `puts are native on \w+/`+testPorts[0], r.link.Reason())
	}
	if r.link.path.native {
		assert.True(t, r.arrivesUnaided(t, timeout))
	} else {
		assert.True(t, versionAtLeast(1, 16), "an earlier UCX tells: %s", r.link.Reason())
		r.arrivesUnaided(t, 0)
	}
}

func TestOnANICTheSignalWaitsForAReadOnEveryChannel(t *testing.T) {
	needPorts(t, 1)
	r := newRoute(t, Transport{Way: RMA, Channels: 2})
	tail, o := r.split(t)
	r.fill(7)
	// The second channel's puts land a page early, which does no harm, but its read is then outside the region.
	const page = 4096
	o.routes[1].tail.address -= page
	o.Send(r.source, []link.Span{
		{To: testBytes, Bytes: messageBytes},
		{From: messageBytes, To: testBytes + messageBytes + page, Bytes: messageBytes},
	}, 1, 1)

	require.Eventually(t, func() bool { return r.link.failure.Load() != nil || r.signal(1) != 0 }, timeout, time.Millisecond)
	assert.Zero(t, r.signal(1))
	assert.True(t, bytes.Equal(r.source.Bytes()[messageBytes:][:messageBytes], tail.Bytes()[messageBytes:][:messageBytes]), "only the read has failed")
}

func TestOfSeveralPortsOneIsUsedUnlessTheyAreNamed(t *testing.T) {
	needPorts(t, 2)
	r := newRoute(t, Transport{Way: RMA, Devices: "all"})
	assert.Len(t, r.link.driver.nics, 1)
	assert.Contains(t, r.link.Reason(), "puts are native")
}

func TestPutsSpreadOverSeveralPortsThatAreNamed(t *testing.T) {
	needPorts(t, 2)
	r := newRoute(t, Transport{Way: RMA, Channels: 2, Devices: strings.Join(testPorts, ",")})
	for i, ch := range r.link.channels {
		p, err := ch.facts().choosePath(false)
		require.NoError(t, err)
		assert.Regexp(t, `^puts are native on \w+/`+testPorts[i], p.how)
	}
	r.fill(9)
	assert.Equal(t, []int{300_000, 300_000}, r.carry(t, 6, 100_000, 6))
	assert.True(t, r.arrivesUnaided(t, timeout))
}

func TestWhereUCXWouldSpreadPutsTheReceiverCounts(t *testing.T) {
	needPorts(t, 2)
	if !versionAtLeast(1, 16) {
		t.Skip("this UCX keeps to one lane")
	}
	r := newRoute(t, Transport{Way: RMA, Devices: "^lo"}) // which leaves all ports to UCX
	assert.Equal(t, "rma", r.link.Way())
	assert.Contains(t, r.link.Reason(), "cannot be ordered on several lanes")
	assert.ErrorContains(t, r.link.CheckGPU(), "only native puts")
	assert.False(t, r.arrivesUnaided(t, time.Second))
}

func TestAPeerOnThisHostThatCannotMapIsSentCopiesPastTheNIC(t *testing.T) {
	needPorts(t, 1)
	r := newRoute(t, Transport{Way: Auto, Workers: 2, Devices: testPorts[0]})
	assert.Equal(t, "tcp", r.link.CopyWay())
	r.sender.Send(r.source, r.fill(8), 1, 4)
	require.Eventually(t, func() bool { return r.signal(1) == 4 }, timeout, time.Millisecond)
	assert.True(t, r.arrived())
}

func TestGPUMemoryIsRefusedWithTheReason(t *testing.T) {
	r := newRoute(t, Transport{Way: TCP})
	assert.False(t, r.link.SendsFromGPU())
	_, err := r.link.RegisterGPU(nil, 1<<20, 4096)
	assert.ErrorContains(t, err, "no RDMA NIC")
}
