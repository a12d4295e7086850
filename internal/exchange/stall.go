package exchange

import (
	"cmp"
	"fmt"
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// longestStall is how long a wait lasts before two ranks compare their calls, unless the timeout is short.
// A caller that takes turns between two waits, with contexts that end sooner, is not stuck in either.
const longestStall = 500 * time.Millisecond

// stall describes a wait for a peer that has lasted long. A rank waits for the signal that it has just sent.
type stall struct {
	Word   int
	Sent   [link.Signals]uint32 // the count of the last signal on each word
	Blocks bool                 // nothing more will be sent until the wait ends

	heardAt time.Duration
}

func (s *stall) in(half int) bool { return s.Word >= half && s.Word < half+wire.MaxAreas }

// lacks reports whether the other rank had not sent the signal that s waits for.
func (s *stall) lacks(other *stall) bool {
	return int32(s.Sent[s.Word]&^wire.Withheld-other.Sent[s.Word]&^wire.Withheld) > 0
}

// deadlocks reports whether this rank's present wait and an earlier one of the peer's each need the other to end.
func (s *stall) deadlocks(theirs *stall) bool {
	switch {
	case theirs.in(wire.Barrier): // it has finished its steps, so this is one more
		return s.in(wire.Dispatch) && theirs.lacks(s)
	case theirs.in(wire.Dispatch) || theirs.in(wire.Combine):
		return !s.in(wire.Barrier) && s.Blocks && theirs.Blocks && s.lacks(theirs) && theirs.lacks(s)
	}
	return false
}

// compareCalls is for a wait that drags. Once that is long, it tells the peer of it from time to time, and ends
// the session if the peer's own wait shows that neither can go on. Both ranks can still vote in Agree.
func (p *Session) compareCalls(since time.Duration, describe func() (stall, bool)) {
	now, long := mesh.Now(), min(longestStall, p.g.mesh.Timeout()/8)
	if now-since < long || p.cause() != nil {
		return
	}
	theirs, due := p.claim.Swap(nil), now-time.Duration(p.claimedAt.Load()) >= long/2
	if theirs == nil && !due {
		return
	}
	switch ours, found := describe(); {
	case !found:
	case theirs != nil && now-theirs.heardAt < long && ours.deadlocks(theirs):
		p.post(notice{Kind: noticeCallsDiffer, Stall: ours, TheirWord: theirs.Word})
		p.rule(callsDiffer{p.Rank, p.g.Rank, theirs.Word, ours.Word})
	case due:
		p.claimedAt.Store(int64(now))
		p.post(notice{Kind: noticeStalled, Stall: ours})
	}
}

func (p *Session) hostStall(word int) stall {
	if word == wire.Barrier {
		word += p.barriers % 2
	}
	s := stall{Word: word, Blocks: true}
	p.g.proxyMu.Lock()
	defer p.g.proxyMu.Unlock()
	for word, value := range p.sent {
		s.Sent[word] = uint32(value)
	}
	return s
}

// kernelStall is for the proxy.
func (p *Session) kernelStall(status device.StatusBlock) (stall, bool) {
	kernel, found := status.Stalled(p.Rank)
	s := stall{Word: kernel.Word, Blocks: kernel.Blocks}
	copy(s.Sent[wire.Dispatch:], kernel.Sent[:])
	s.Sent[wire.Barrier], s.Sent[wire.Barrier+1] = uint32(p.sent[wire.Barrier]), uint32(p.sent[wire.Barrier+1])
	return s, found
}

// callsDiffer is the error of two ranks that wait for each other.
type callsDiffer struct{ peer, rank, theirWord, ourWord int }

func (e callsDiffer) Unwrap() error { return mesh.ErrMismatch }

func (e callsDiffer) Error() string {
	name := func(word int) string {
		return cmp.Or(map[int]string{
			wire.Dispatch: "a dispatch", wire.Dispatch + 1: "the dispatch of a second step",
			wire.Combine: "a combine", wire.Combine + 1: "the combine of a second step",
		}[word], "Barrier")
	}
	return fmt.Sprintf("the calls of two ranks differ: rank %d waits in %s and rank %d in %s, each for the other; "+
		"make the same calls in the same order on all ranks, and overlap the same steps", e.peer, name(e.theirWord), e.rank, name(e.ourWord))
}
