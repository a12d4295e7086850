package exchange

import (
	"errors"
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// gpuBackend keeps a GPU's kernels informed of the sessions, and the sessions of what the kernels do.
type gpuBackend struct {
	g       *Group
	gpu     device.GPU
	proxy   *proxy // nil if there can be no peer
	inboxes pool[device.Shared]
	window  link.Region // the device window, once a transport sends from it
	call    device.Call // of writeActive
}

func newGPUBackend(g *Group, gpu device.GPU) *gpuBackend {
	b := &gpuBackend{g: g, gpu: gpu}
	b.inboxes.layout, b.inboxes.alloc = g.Layout, gpu.AllocShared
	return b
}

func (b *gpuBackend) start(dispatch, combine Operation) {
	if b.g.Layout.Ranks > 1 {
		b.proxy = startProxy(b.g, b.gpu, dispatch, combine)
	}
}

// finish relies on the proxy to end the waits of a group that is closing.
func (b *gpuBackend) finish() error {
	defer b.proxy.stop()
	return b.gpu.Finish()
}

func (b *gpuBackend) close() {
	b.inboxes.close()
	if b.window != nil {
		b.window.Close()
	}
}

// offer adds the device window and an inbox beside it, for a peer that may be able to import them.
func (b *gpuBackend) offer(h *handshake, offer *greeting) (err error) {
	offer.GPU = b.gpu.ID()
	if b.gpu.Share() == nil || !h.peer.Link.Maps() {
		return nil
	}
	if h.deviceInbox, err = b.inboxes.take(); err != nil {
		return err
	}
	h.session.hold(h.deviceInbox)
	offer.Device = memoryOffer{b.gpu.Share(), h.deviceInbox.memory.Descriptor(), h.deviceInbox.offset}
	return nil
}

// reach imports both of a peer's device memories, or neither.
func (b *gpuBackend) reach(h *handshake, offer, answer *greeting) {
	h.sameGPU = offer.GPU == b.gpu.ID()
	if !answer.Maps || offer.Device.Window == nil {
		return
	}
	window := b.gpu.Import(offer.Device.Window, h.theirLayout.WindowBytes)
	if window == nil {
		return
	}
	inboxes := b.gpu.Import(offer.Device.Inboxes, b.g.Layout.PoolBytes)
	if inboxes == nil {
		window.Close()
		return
	}
	h.session.hold(window)
	h.session.hold(inboxes)
	h.deviceWindow, h.theirDeviceInbox = window.Address(), inboxes.Address()+uintptr(offer.Device.InboxAt)
	answer.Imports = true
}

func (b *gpuBackend) settle(h *handshake, answer *greeting) { h.imported = h.maps && answer.Imports }

// install pins whatever the kernels must reach in host memory.
func (b *gpuBackend) install(h *handshake) (err error) {
	p := h.session
	pin := func(memory []byte, offset int) uintptr {
		pinned, pinning := b.gpu.Pin(memory)
		if pinning != nil {
			err = errors.Join(err, pinning)
			return 0
		}
		p.hold(pinned)
		return pinned.Address() + uintptr(offset)
	}
	peer := device.Peer{Session: p.id, View: p.View, Sent: p.Sent(), SameGPU: h.sameGPU, HostInbox: !h.imported}

	// What the peer writes and reads here.
	direct := false
	switch {
	case h.imported:
		peer.Inbox, p.way = h.deviceInbox.memory.Address()+uintptr(h.deviceInbox.offset), "device"
	case p.Sent():
		peer.Inbox, direct = pin(p.Inbox, 0), b.sendsDirect(p)
	default:
		peer.Inbox = pin(h.inbox.memory.Bytes(), h.inbox.offset)
	}
	if peer.ReadsHost = !h.imported && !direct; direct {
		p.way, p.source = p.way+"-direct", b.window
	} else if peer.ReadsHost && b.gpu.Share() != nil {
		if _, err := b.g.hostWindow(); err != nil {
			return err
		}
		p.way, p.source = p.way+"-staged", b.g.region
	}

	// What we read and write there.
	switch {
	case p.Sent():
		peer.Rows, peer.TheirInbox = peer.Inbox, pin(p.staging.memory.Bytes(), p.staging.offset)
	case h.deviceWindow != 0:
		peer.Rows, peer.TheirInbox, p.deviceInbox = h.deviceWindow, h.theirDeviceInbox, h.theirDeviceInbox
	default:
		peer.Rows, peer.TheirInbox = pin(p.Rows, 0), pin(h.theirInboxes, h.theirInboxAt)
	}
	if err != nil {
		return err
	}
	return b.gpu.SetPeer(p.Rank, peer)
}

// sendsDirect reports whether the link can send from the device window, which it then has registered.
func (b *gpuBackend) sendsDirect(p *Session) bool {
	g := b.g
	sender, ok := p.peer.Link.(link.GPUSender)
	if !ok || b.gpu.Share() == nil || !sender.SendsFromGPU() {
		return false
	}
	if b.window == nil {
		region, err := sender.RegisterGPU(b.gpu, b.gpu.Window().Address, g.Layout.WindowBytes)
		if err != nil {
			g.mesh.Logger().Warn("rows are staged through host memory", "peer", p.Rank, "why", err)
			return false
		}
		b.window = region
	}
	return true
}

func (b *gpuBackend) mask(p *Session) (err error) {
	if p.deviceInbox != 0 {
		err = b.gpu.Revoke(p.deviceInbox)
	}
	return errors.Join(err, b.gpu.SetPeer(p.Rank, device.Peer{}))
}

func (b *gpuBackend) masked(p *Session) bool { return b.gpu.StatusBlock().Masked(p.Rank) == p.id }

// afterMask keeps the memory until the next activation, since freeing it would wait for the device.
func (b *gpuBackend) afterMask() {}

func (b *gpuBackend) catchUp() { b.proxy.runOnce() }
func (b *gpuBackend) wake()    { b.proxy.wake() }
func (b *gpuBackend) release() {} // the proxy drives the channels

func (b *gpuBackend) beforeHostWait() {
	b.g.refresh()
	b.wake()
}

func (b *gpuBackend) status() (report *Report, refusal error) {
	g, status := b.g, b.gpu.StatusBlock()
	tokens := status.TakeLostTokens()
	var faults mesh.Faults
	for rank := range g.sessions {
		var why error
		switch fault := status.TakeFault(rank); {
		case fault.Kind == device.FaultTag:
			why = TagError(rank, fault.TheirTag, g.Rank, fault.OurTag)
		case fault.Kind == device.FaultPlacement:
			why = PlacementError(rank, g.Rank)
		case fault.Kind == device.FaultCorrupt:
			why = CorruptError(rank)
		case fault.Kind == device.FaultOverflow:
			why = OverflowError(rank, g.Rank)
		case fault.Kind == device.FaultRevoked:
			why = revokedError(rank)
		case fault.Kind == device.FaultGone || fault.Lost:
			b.catchUp()
			why = g.absence(rank)
		default:
			continue
		}
		faults = append(faults, mesh.Fault{Rank: rank, Err: why})
	}
	return g.report(faults, tokens), status.TakeRefusal()
}

func (b *gpuBackend) writeActive(to device.Memory, stream uintptr) error {
	l := b.g.Layout
	b.call = device.Call{Layout: l, Stream: stream, Y: to}
	return b.gpu.Launch(&b.call, device.Launch{Kernel: device.WriteActive, Grid: device.OneBlock(l.Ranks)})
}

func (b *gpuBackend) forgetFaults() {
	status := b.gpu.StatusBlock()
	status.TakeLostTokens()
	for rank := range b.g.sessions {
		status.TakeFault(rank)
	}
}

func (b *gpuBackend) progress() (device.Progress, error)  { return b.gpu.Progress() }
func (b *gpuBackend) setProgress(p device.Progress) error { return b.gpu.SetProgress(p) }
func (b *gpuBackend) waited() ([]time.Duration, error)    { return b.gpu.Waited() }

func (b *gpuBackend) steps() (uint64, error) {
	progress, err := b.gpu.Progress()
	return progress.Steps, err
}
