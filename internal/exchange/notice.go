package exchange

import (
	"encoding/json"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// A notice says that its sender will signal no more in a session.
type notice struct {
	Session uint32
	Kind    noticeKind
	Last    [link.Signals]uint64 // signals that may still be on their way
}

type noticeKind int

const (
	noticeClosed noticeKind = iota
	noticeMasked
	noticeAgreeing
)

func (p *Session) notify(kind noticeKind) {
	n := notice{Session: p.id, Kind: kind}
	if p.sender != nil {
		p.g.proxyMu.Lock()
		n.Last = p.sent
		p.g.proxyMu.Unlock()
	}
	p.peer.Send(p.g.topic("notice"), mesh.Encode(n))
}

func (g *Group) takeNotice(from *mesh.Peer, body []byte) {
	var n notice
	p := g.sessions[from.Rank].Load()
	if json.Unmarshal(body, &n) != nil || p == nil || p.peer != from || p.id != n.Session {
		return
	}
	// A notice travels apart from the data, and must not overtake the sender's last step.
	for start := mesh.Now(); !p.caughtUp(n.Last) && mesh.Now()-start < mesh.Linger; {
		time.Sleep(time.Millisecond)
	}
	why := mesh.Explain(mesh.ErrGone, "rank %d has closed its group", p.Rank)
	switch n.Kind {
	case noticeMasked:
		why = mesh.Explain(mesh.ErrDropped, "rank %d has masked this rank", p.Rank)
	case noticeAgreeing:
		why = mesh.Explain(ErrAgreeing, "rank %d is waiting in Agree: call it here too", p.Rank)
	}
	if p.rule(why); n.Kind != noticeAgreeing {
		p.part(why)
	}
	g.backend.wake()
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
