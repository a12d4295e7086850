package exchange

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// Two ranks start a session in four rounds of messages, each round with all new peers at once:
//
//	offer    the settings, and how to map the window
//	answer   whether it was mapped, or else an inbox to write to
//	ready    the lease is in place
//	go       so is everyone else's: from here on a kernel may wait, as nobody will allocate
//
// Either side can refuse in any round, and both then stop after that round, so no message is left over.
type greeting struct {
	Refusal  string `json:",omitempty"`
	Mismatch bool   `json:",omitempty"`

	Nonce        uint32         `json:",omitempty"`
	Settings     []link.Setting `json:",omitempty"`
	MaxLocal     int            `json:",omitempty"`
	Steps        uint64         `json:",omitempty"`
	Agreements   uint64         `json:",omitempty"`
	Window       []byte         `json:",omitempty"`
	DeviceWindow []byte         `json:",omitempty"`

	Inbox       []byte `json:",omitempty"`
	ReadsDevice bool   `json:",omitempty"`
}

// candidate is a peer on its way to a session.
type candidate struct {
	peer         *mesh.Peer
	session      *Session
	ours, theirs greeting
	readsDevice  bool  // we read its device window
	err          error // why it is refused
	over         bool  // no more rounds
}

// Activate starts a new session with each of the ranks, which must be doing the same for this one.
// It returns the faults of those it failed with; the rest are active.
func (g *Group) Activate(ctx context.Context, ranks []int) (mesh.Faults, error) {
	if ctx.Err() != nil { // an interrupted round would cost the connections
		return nil, context.Cause(ctx)
	}
	ctx, unbind := g.bind(ctx)
	defer unbind()
	return g.activate(ctx, nil, slices.Compact(slices.Sorted(slices.Values(ranks))))
}

// activate starts sessions over the given connections, and over those that it awaits from the ranks.
func (g *Group) activate(ctx context.Context, known []*mesh.Peer, ranks []int) (mesh.Faults, error) {
	g.refresh()
	g.releaseRetired()
	progress, err := g.progress()
	if err != nil {
		return nil, err
	}

	peers, faults := g.mesh.Await(ctx, ranks)
	peers = append(peers, known...)
	candidates := make([]*candidate, len(peers))
	for i, peer := range peers {
		candidates[i] = &candidate{peer: peer, ours: g.offer(progress.Steps)}
	}
	g.round(ctx, candidates, func(c *candidate) error {
		if err := g.attach(c); err != nil {
			return err
		}
		// A rank that has been away takes up the group's counts, and the group is past its failures.
		if c.theirs.Steps > progress.Steps || c.theirs.Agreements > g.agreements {
			progress = device.Progress{Steps: max(progress.Steps, c.theirs.Steps)}
			g.agreements = max(g.agreements, c.theirs.Agreements)
		}
		return nil
	})
	g.round(ctx, candidates, g.install)
	g.releaseRetired()
	err = g.setProgress(progress)
	g.round(ctx, candidates, nil)
	g.round(ctx, candidates, nil)

	for _, c := range candidates {
		if c.err == nil {
			g.unreported = slices.DeleteFunc(g.unreported, func(f mesh.Fault) bool { return f.Rank == c.peer.Rank })
			continue
		}
		faults = append(faults, mesh.Fault{Rank: c.peer.Rank, Err: c.err})
		if c.session != nil && c.session.active.Load() {
			err = errors.Join(err, g.mask(c.session, c.err))
		} else if c.session != nil {
			c.session.release()
		}
	}
	g.refresh()
	return faults, err
}

// round swaps a message with each candidate, then calls next for those with whom all is well.
func (g *Group) round(ctx context.Context, candidates []*candidate, next func(*candidate) error) {
	var all sync.WaitGroup
	for _, c := range candidates {
		if !c.over {
			all.Go(func() { g.swap(ctx, c) })
		}
	}
	all.Wait()
	for _, c := range candidates {
		if !c.over && next != nil {
			c.err = next(c)
		} else {
			c.ours = greeting{}
		}
	}
}

func (g *Group) swap(ctx context.Context, c *candidate) {
	rank := c.peer.Rank
	if c.err != nil {
		c.ours = greeting{Refusal: c.err.Error(), Mismatch: errors.Is(c.err, mesh.ErrMismatch)}
	}
	c.peer.Send(g.topic("join"), mesh.Encode(c.ours))
	body, err := c.peer.Receive(ctx, g.topic("join"))
	c.theirs = greeting{}
	if err == nil && json.Unmarshal(body, &c.theirs) != nil {
		err = mesh.Explain(mesh.ErrMismatch, "rank %d sent a message that cannot be read", rank)
	}
	switch {
	case err != nil: // the rounds are out of step for good, so the connection goes too
		if ctx.Err() != nil {
			err = fmt.Errorf("waiting for rank %d to join the group: %w", rank, err)
		}
		c.peer.Leave(err)
	case c.theirs.Mismatch:
		err = mesh.Explain(mesh.ErrMismatch, "%s", c.theirs.Refusal)
	case c.theirs.Refusal != "":
		err = fmt.Errorf("rank %d cannot join the group: %s", rank, c.theirs.Refusal)
	}
	if c.err == nil {
		c.err = err
	}
	c.over = c.err != nil
}

func (g *Group) offer(steps uint64) greeting {
	offer := greeting{
		Nonce: rand.Uint32(), Settings: g.config.Settings, MaxLocal: g.Layout.MaxLocal, Steps: steps,
		Agreements: g.agreements, Window: g.region.Descriptor(),
	}
	if g.Queue != nil {
		offer.DeviceWindow = g.Queue.Share()
	}
	return offer
}

// attach takes an offer: it maps the peer's window or makes an inbox, and prepares the answer.
func (g *Group) attach(c *candidate) (err error) {
	peer, offer := c.peer, &c.theirs
	if err := mesh.Compare(g.Rank, g.config.Settings, peer.Rank, offer.Settings); err != nil {
		return err
	}
	if offer.MaxLocal < 1 || offer.MaxLocal > g.Layout.Experts {
		return CorruptError(peer.Rank)
	}
	p := &Session{Rank: peer.Rank, g: g, peer: peer, id: max(1, c.ours.Nonce+offer.Nonce), way: peer.Link.Way()}
	p.parted, p.part = context.WithCancelCause(context.Background())
	c.session, c.ours = p, greeting{}
	defer func() {
		if err != nil && !errors.Is(err, mesh.ErrMismatch) {
			err = fmt.Errorf("reaching the window of rank %d from rank %d: %w", p.Rank, g.Rank, err)
		}
	}()

	theirs := g.Layout.WithMaxLocal(offer.MaxLocal)
	if p.memory, err = peer.Link.Map(offer.Window); err != nil {
		return err
	}
	if p.memory == nil {
		if c.ours.Inbox, err = g.openInbox(p); err != nil {
			return err
		}
	} else if p.View = theirs.WindowView(g.Rank); len(p.memory.Bytes()) < theirs.WindowBytes {
		return CorruptError(peer.Rank)
	}
	p.Memory = p.memory.Bytes()
	p.theirs, p.ours = wire.At[wire.Line](p.Memory, p.View.Line), wire.At[wire.Line](g.Window, wire.LineAt(p.Rank))
	if p.hasInbox {
		p.theirs[wire.Lease].Store(uint64(p.id)) // an inbox is never overwritten early
	}

	if g.Queue == nil {
		return nil
	}
	if !p.hasInbox && offer.DeviceWindow != nil {
		p.attachment = g.Queue.Import(offer.DeviceWindow, theirs.WindowBytes)
	}
	if c.readsDevice = p.attachment != nil; !c.readsDevice {
		p.attachment, err = g.Queue.Pin(p.Memory)
	}
	c.ours.ReadsDevice = c.readsDevice
	return err
}

func (g *Group) openInbox(p *Session) ([]byte, error) {
	region, err := g.driver.Alloc(g.Layout.InboxBytes)
	if err != nil {
		return nil, err
	}
	p.memory, p.View, p.hasInbox = region, *g.Layout.InboxView(), true
	if p.inbox, err = p.peer.Link.OpenInbox(region); err != nil {
		return nil, err
	}
	return p.inbox.Descriptor(), nil
}

// install takes an answer, and makes the new session the rank's. The peer is between steps too,
// so it reads nothing of the old one any more.
func (g *Group) install(c *candidate) (err error) {
	p, answer := c.session, c.theirs
	c.ours = greeting{}
	if answer.Inbox != nil {
		if p.sender, err = p.peer.Link.OpenSender(answer.Inbox); err != nil {
			return fmt.Errorf("reaching the inbox on rank %d from rank %d: %w", p.Rank, g.Rank, err)
		}
	}
	p.source = g.sourceFor(p)
	switch {
	case answer.ReadsDevice:
		p.way = "device"
	case p.source != g.region:
		p.way += "-direct"
	case g.Queue != nil && g.Queue.Share() != nil:
		p.way += "-staged"
	}
	for word := range p.sent {
		p.sent[word] = wire.FirstSignal(p.id)
	}

	g.proxyMu.Lock()
	if old := g.sessions[p.Rank].Swap(p); old != nil {
		old.kernelWatchdog.End()
		old.active.Store(false)
		g.retired = append(g.retired, old)
	}
	p.ours[wire.Lease].Store(uint64(p.id))
	p.active.Store(true)
	g.proxyMu.Unlock()

	g.ranks[p.Rank] = device.Rank{Active: true, Memory: p.Memory, View: p.View}
	if g.Queue == nil {
		return nil
	}
	return g.Queue.SetPeer(p.Rank, device.Peer{
		Session: p.id, Base: p.attachment.Address(), View: p.View, ReadsHost: !answer.ReadsDevice,
		Sent: p.Sent(), Direct: p.source != g.region,
	})
}

// sourceFor returns the device window if the link can send from there, and else the host window.
func (g *Group) sourceFor(p *Session) link.Region {
	sender, ok := p.peer.Link.(link.GPUSender)
	if !ok || p.sender == nil || g.Queue == nil || g.Queue.Share() == nil || !sender.SendsFromGPU() {
		return g.region
	}
	if g.gpuRegion == nil {
		region, err := sender.RegisterGPU(g.Queue, g.Engine.Window().Address, g.Layout.WindowBytes)
		if err != nil {
			g.mesh.Logger().Warn("rows are staged through host memory", "peer", p.Rank, "why", err)
			return g.region
		}
		g.gpuRegion = region
	}
	return g.gpuRegion
}

// Mask ends the sessions with the ranks, and tells them. The connections stay.
func (g *Group) Mask(ranks []int) (err error) {
	g.refresh()
	g.drain(slices.DeleteFunc(slices.Clone(g.live), func(p *Session) bool { return !slices.Contains(ranks, p.Rank) }))
	// A session that has ended already is no exception: its rank may be waiting for our vote,
	// and from now on the caller's word counts in Agree, not that rank's.
	for _, rank := range ranks {
		if p := g.sessions[rank].Load(); p != nil {
			p.notify(noticeMasked)
			why := mesh.Explain(ErrMasked, "rank %d is masked, but the placement has experts on it", rank)
			p.verdict.Store(&why)
			err = errors.Join(err, g.mask(p, why))
		}
	}
	g.unreported = slices.DeleteFunc(g.unreported, func(f mesh.Fault) bool { return slices.Contains(ranks, f.Rank) })
	g.refresh()
	if g.Queue == nil { // a GPU would wait for the device, so its memory stays until the next activation
		g.releaseRetired()
	}
	return err
}

func (g *Group) progress() (device.Progress, error) {
	if g.Queue != nil {
		return g.Queue.Progress()
	}
	return device.Progress{Steps: g.steps.Load(), FailedStep: g.failedStep}, nil
}

func (g *Group) setProgress(p device.Progress) error {
	if g.Queue != nil {
		return g.Queue.SetProgress(p)
	}
	g.steps.Store(p.Steps)
	g.failedStep = p.FailedStep
	return nil
}
