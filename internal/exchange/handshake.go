package exchange

import (
	"errors"
	"fmt"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// greeting is what two ranks tell each other of their memory, in three rounds.
type greeting struct {
	// The offer: the settings, and how to map the inbox for this session, and a device window.
	Refusal      string         `json:",omitempty"` // why there is no offer
	Settings     []link.Setting `json:",omitempty"`
	MaxLocal     int            `json:",omitempty"`
	GPU          string         `json:",omitempty"`
	Host, Device memoryOffer    `json:",omitzero"`
	Trial        trialOffer     `json:",omitzero"`

	// The answer: whether the host memory was mapped, and the device memory imported.
	Maps     bool        `json:",omitempty"`
	Unmapped string      `json:",omitempty"` // why not
	Import   importing   `json:",omitzero"`
	Probe    probeSource `json:",omitempty"`

	// Last: our host window if the peer is to read that, or unless both have mapped, an inbox to send to.
	Window  []byte  `json:",omitempty"`
	Inbox   []byte  `json:",omitempty"`
	Verdict verdict `json:",omitzero"`
	// With that, if the sender accepts only some ways: those, and the one that it has.
	Ways []string `json:",omitempty"`
	Way  way      `json:",omitzero"`
}

type memoryOffer struct {
	Window  []byte `json:",omitempty"`
	Inboxes []byte
	InboxAt int
}

// handshake sets up the memory of one session. Each of its stages takes the peer's greeting from the stage
// before and returns ours. After a failure, the caller releases the session or masks it.
type handshake struct {
	g       *Group
	peer    *mesh.Peer
	session *Session

	inbox        *inbox[link.Region]
	theirLayout  *wire.Layout
	theirInboxes []byte
	theirInboxAt int
	maps         bool // we do, and after the answers, both do

	// The self-tests: the peer's of this rank's inbox, and this rank's of the peer's.
	trial    *trial // after the verdict, nil unless it is the session's inbox
	verdict  verdict
	probe    probeSource
	undirect cause // why the probe is not from a GPU

	gpuHandshake
}

func (g *Group) newHandshake(peer *mesh.Peer) *handshake {
	p := &Session{Rank: peer.Rank, g: g, peer: peer}
	return &handshake{g: g, peer: peer, session: p}
}

func (h *handshake) offer() (offer greeting, err error) {
	g := h.g
	if h.inbox, err = g.inboxes.take(); err != nil {
		return offer, err
	}
	h.session.hold(h.inbox)
	offer = greeting{
		Settings: g.config.Settings, MaxLocal: g.Layout.MaxLocal,
		Host: memoryOffer{Inboxes: h.inbox.memory.Descriptor(), InboxAt: h.inbox.offset},
	}
	if err = g.backend.offer(h, &offer); err == nil {
		err = h.offerTrial(&offer)
	}
	return offer, err
}

// answer checks the peer's offer, and maps what it can.
func (h *handshake) answer(offer greeting) (answer greeting, err error) {
	g, l, p := h.g, h.g.Layout, h.session
	if err := mesh.Compare(g.Rank, g.config.Settings, p.Rank, offer.Settings); err != nil {
		return answer, err
	}
	isInbox := func(at int) bool { return at >= 0 && at < l.PoolBytes && at%l.InboxBytes == 0 }
	if offer.MaxLocal < 1 || offer.MaxLocal > l.Experts || !isInbox(offer.Host.InboxAt) || !isInbox(offer.Device.InboxAt) {
		return answer, CorruptError(p.Rank)
	}
	h.theirLayout, h.theirInboxAt = l.WithMaxLocal(offer.MaxLocal), offer.Host.InboxAt
	if h.theirInboxes, err = h.mapTheirs(offer.Host.Inboxes, l.PoolBytes); err != nil {
		return answer, err
	}
	h.maps = h.theirInboxes != nil
	if answer.Maps = h.maps; !h.maps {
		answer.Unmapped = h.peer.Link.Reason()
	}
	g.backend.reach(h, &offer, &answer)
	h.probe, err = h.sendProbe(&offer.Trial)
	answer.Probe = h.probe
	return answer, err
}

// mapTheirs returns nil if the link sends instead.
func (h *handshake) mapTheirs(descriptor []byte, bytes int) ([]byte, error) {
	mapping, err := h.peer.Link.Map(descriptor)
	if err != nil || mapping == nil {
		return nil, h.explain("window of", err)
	}
	if h.session.hold(mapping); len(mapping.Bytes()) < bytes {
		return nil, CorruptError(h.peer.Rank)
	}
	return mapping.Bytes(), nil
}

func (h *handshake) explain(what string, err error) error {
	if err == nil || errors.Is(err, mesh.ErrMismatch) {
		return err
	}
	return fmt.Errorf("reaching the %s rank %d from rank %d: %w", what, h.peer.Rank, h.g.Rank, err)
}

// settle takes the peer's answer, and chooses the way.
func (h *handshake) settle(answer greeting) (last greeting, err error) {
	g, p := h.g, h.session
	h.maps = h.maps && answer.Maps
	p.way = h.linkWay(&answer)
	g.backend.settle(h, &answer)
	if err := h.judgeProbe(answer.Probe); err != nil {
		return last, err
	}
	if last, err = h.openMemory(); err != nil {
		return last, err
	}
	g.backend.chooseWay(h)
	if last.Verdict = h.verdict; len(g.config.Ways) > 0 {
		last.Ways, last.Way = g.config.Ways, p.way
	}
	return last, nil
}

// openMemory opens what the peer is to write to or read.
func (h *handshake) openMemory() (greeting, error) {
	g, l, p := h.g, h.g.Layout, h.session
	p.View = h.theirLayout.WindowView(p.Rank, g.Rank)
	p.Inbox = h.inbox.memory.Bytes()[h.inbox.offset:][:l.InboxBytes]
	if !h.maps {
		open := h.openCopyInbox
		if h.imported {
			open = h.openSignalInbox
		}
		gate, err := open()
		if err != nil {
			return greeting{}, h.explain("window of", err)
		}
		return greeting{Inbox: gate.Descriptor()}, nil
	}

	if p.TheirInbox = h.theirInboxes[h.theirInboxAt:][:l.InboxBytes]; h.imported {
		return greeting{}, nil
	}
	if _, err := g.hostWindow(); err != nil {
		return greeting{}, err
	}
	return greeting{Window: g.region.Descriptor()}, nil
}

// openSignalInbox is for two GPUs that share their windows and no host memory. Kernels need nothing more, and
// the host's own signals, those of barriers, go over the channels.
func (h *handshake) openSignalInbox() (link.Inbox, error) {
	p := h.session
	p.TheirInbox, p.source = make([]byte, wire.LineBytes), h.inbox.memory
	return p.holdGate(h.peer.Link.OpenInboxAt(h.inbox.memory, h.inbox.offset))
}

func (p *Session) holdGate(gate link.Inbox, err error) (link.Inbox, error) {
	if err == nil {
		p.hold(gate)
	}
	return gate, err
}

// openCopyInbox opens an inbox with room for rows. The one that was offered serves to stage our own copies.
func (h *handshake) openCopyInbox() (link.Inbox, error) {
	l, p := h.g.Layout, h.session
	p.TheirInbox, p.staging, p.source, p.View = p.Inbox, h.inbox, h.g.region, *l.CopyView()
	p.View.RecordRows = h.theirLayout.RecordRows()
	if p.registered += l.CopyInboxBytes; h.trial != nil {
		p.Inbox = h.trial.head.Bytes()
		return h.trial.gate, nil
	}
	region, err := h.g.driver.Alloc(l.CopyInboxBytes)
	if err != nil {
		return nil, err
	}
	p.hold(region)
	p.Inbox, p.Rows = region.Bytes(), region.Bytes()
	return p.holdGate(h.peer.Link.OpenInbox(region))
}

// reachRows opens the sender, or maps the peer's host window unless we read its device window.
func (h *handshake) reachRows(last greeting) (err error) {
	switch p := h.session; {
	case !h.maps:
		if p.sender, err = h.peer.Link.OpenSender(last.Inbox); err != nil {
			return h.explain("inbox on", err)
		}
		p.hold(p.sender)
	case h.deviceWindow == 0:
		if p.Rows, err = h.mapTheirs(last.Window, h.theirLayout.WindowBytes); err == nil && p.Rows == nil {
			err = h.explain("window of", errors.New("its inbox can be mapped but its window cannot"))
		}
	}
	return err
}

// install makes the new session the rank's, in place of any other.
func (h *handshake) install(last greeting) (err error) {
	g, p := h.g, h.session
	if err := h.concludeWays(&last); err != nil {
		return err
	}
	if err := h.reachRows(last); err != nil {
		return err
	}
	p.theirs, p.ours = wire.At[wire.Line](p.Inbox, 0), wire.At[wire.Line](p.TheirInbox, 0)
	for word := range p.sent {
		p.sent[word] = wire.FirstSignal(p.id)
	}

	// An incarnation that was stopped and has been replaced may wake in the middle of reading our rows.
	old := g.sessions[p.Rank].Load()
	if old != nil && old.active.Load() {
		if err := g.mask(old, mesh.Explain(ErrMasked, "rank %d has a new session", p.Rank)); err != nil {
			return err
		}
	}
	if err := g.backend.install(h); err != nil {
		return h.explain("window of", err)
	}
	p.logWay()

	g.proxyMu.Lock()
	defer g.proxyMu.Unlock()
	if old != nil {
		old.kernelWatchdog.End()
		g.retired = append(g.retired, old)
	}
	p.active.Store(true)
	g.sessions[p.Rank].Store(p)
	g.Peers[p.Rank] = p.Peer
	g.Peers[p.Rank].Active = true
	return nil
}
