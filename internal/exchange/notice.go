package exchange

import (
	"encoding/json"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// A notice says that its sender will signal no more in a session, or for noticeStalled that it waits to.
type notice struct {
	Session uint32
	Kind    noticeKind
	Last    [link.Signals]uint64 // signals that may still be on their way

	Stall     stall `json:",omitzero"`
	TheirWord int   `json:",omitempty"` // that the receiver waits for, where calls differ
}

type noticeKind int

const (
	noticeClosed noticeKind = iota
	noticeMasked
	noticeAgreeing
	noticeLeft
	noticeStalled
	noticeCallsDiffer
)

func (p *Session) notify(kind noticeKind) {
	n := notice{Kind: kind}
	if p.sender != nil {
		p.g.proxyMu.Lock()
		n.Last = p.sent
		p.g.proxyMu.Unlock()
	}
	p.post(n)
}

func (p *Session) post(n notice) {
	n.Session = p.id
	p.peer.Send(p.g.topic("notice"), mesh.Encode(n))
}

func (g *Group) takeNotice(from *mesh.Peer, body []byte) {
	var n notice
	p := g.sessions[from.Rank].Load()
	if json.Unmarshal(body, &n) != nil || p == nil || p.peer != from || p.id != n.Session {
		return
	}
	switch n.Kind {
	case noticeStalled:
		n.Stall.heardAt = mesh.Now()
		p.claim.Store(&n.Stall)
	case noticeAgreeing:
		p.summonedAt.CompareAndSwap(0, int64(mesh.Now()))
		if why := agreeingError(p.Rank); p.caughtUp(n.Last) {
			p.heed(n, why)
		} else { // the peer's votes and probes must not wait for its rows
			go p.heed(n, why)
		}
	case noticeCallsDiffer:
		p.heed(notice{}, callsDiffer{p.Rank, g.Rank, n.Stall.Word, n.TheirWord})
	case noticeMasked:
		p.summonedAt.Store(answered)
		p.heed(n, mesh.Explain(mesh.ErrDropped, "rank %d has masked this rank", p.Rank))
	case noticeLeft:
		p.summonedAt.Store(answered)
		p.heed(n, mesh.Explain(mesh.ErrGone, "rank %d has left the group in the middle of a call", p.Rank))
	default:
		p.summonedAt.Store(answered)
		p.heed(n, mesh.Explain(mesh.ErrGone, "rank %d has closed its group", p.Rank))
	}
}

// heed stops waiting for the peer. A notice travels apart from the data, and must not overtake the last step.
func (p *Session) heed(n notice, why error) {
	for start := mesh.Now(); !p.caughtUp(n.Last) && mesh.Now()-start < mesh.Linger; {
		time.Sleep(time.Millisecond)
	}
	p.rule(why)
	p.g.backend.wake()
}

func agreeingError(rank int) error {
	return mesh.Explain(ErrAgreeing, "rank %d is waiting in Agree: call it here too", rank)
}

// answered is the time of a summons that no longer holds.
const answered = -1

// summons is the group's [mesh.Summoner].
func (g *Group) summons() (since time.Duration, why error) {
	first := -1
	for rank := range g.sessions {
		p := g.sessions[rank].Load()
		if p == nil || p.peer.Err() != nil {
			continue
		}
		if at := time.Duration(p.summonedAt.Load()); at > 0 && (first < 0 || at < since) {
			first, since = rank, at
		}
	}
	if first < 0 {
		return 0, nil
	}
	return since, agreeingError(first)
}

func (p *Session) caughtUp(last [link.Signals]uint64) bool {
	p.releasing.Lock()
	defer p.releasing.Unlock()
	if p.released.Load() {
		return true
	}
	for word, value := range last {
		// A word that was never used holds FirstSignal at the sender and 0 here.
		if word != wire.Revoked && uint32(value) != 0 && p.theirs[word].Load() != value {
			return false
		}
	}
	return true
}
