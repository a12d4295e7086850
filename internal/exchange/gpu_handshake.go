package exchange

import (
	"errors"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// gpuHandshake is a GPU's part of a handshake.
type gpuHandshake struct {
	deviceInbox                    *inbox[device.Shared]
	deviceWindow, theirDeviceInbox uintptr // the peer's, if we read its window in place
	imported                       bool    // it reads ours in place
	theirGPU                       string
	ourImport                      importing
	sharing                        cause // of imported
}

// importing is how one rank's import of the other's device window has gone. It is zero if none was tried.
type importing struct {
	Handle   string `json:",omitempty"` // the kind with which it succeeded
	Failure  string `json:",omitempty"`
	Expected bool   `json:",omitempty"` // as between hosts
}

// offer adds the device window and an inbox beside it, for a peer that may be able to import them.
func (b *gpuBackend) offer(h *handshake, offer *greeting) (err error) {
	offer.GPU = b.gpu.ID()
	if b.gpu.Share() == nil || !h.peer.Link.MayShare() {
		return nil
	}
	if h.deviceInbox, err = b.inboxes.take(); err != nil {
		return err
	}
	h.session.hold(h.deviceInbox)
	offer.Device = memoryOffer{b.gpu.Share(), h.deviceInbox.memory.Descriptor(), h.deviceInbox.offset}
	return nil
}

// reach tries to import the peer's device memory, unless that would be of no use.
func (b *gpuBackend) reach(h *handshake, offer, answer *greeting) {
	h.theirGPU = offer.GPU
	if offer.Device.Window == nil || !h.maps && h.deviceInbox == nil {
		return
	}
	if err := b.importBoth(h, &offer.Device); err != nil {
		h.ourImport = importing{Failure: err.Error(), Expected: errors.Is(err, device.ErrOtherHost)}
	}
	answer.Import = h.ourImport
}

// importBoth imports the window and the inboxes, or neither.
func (b *gpuBackend) importBoth(h *handshake, offer *memoryOffer) error {
	window, err := b.gpu.Import(offer.Window, h.theirLayout.WindowBytes)
	if err != nil {
		return err
	}
	inboxes, err := b.gpu.Import(offer.Inboxes, b.g.Layout.PoolBytes)
	if err != nil {
		window.Close()
		return err
	}
	h.session.hold(window)
	h.session.hold(inboxes)
	h.deviceWindow, h.theirDeviceInbox = window.Address(), inboxes.Address()+uintptr(offer.InboxAt)
	h.ourImport.Handle = window.Handle()
	return nil
}

// settle decides who reads whose device window. A session has copies in both directions or in neither, so two
// ranks that do not map each other's host memory must both have imported.
func (b *gpuBackend) settle(h *handshake, answer *greeting) {
	theirs, ours := answer.Import, h.ourImport
	if h.deviceInbox == nil {
		theirs = importing{}
	}
	if h.imported = theirs.Handle != "" && (h.maps || ours.Handle != ""); !h.maps && !h.imported {
		h.deviceWindow = 0
	}
	switch {
	case b.gpu.Share() == nil:
		h.sharing = cause{Text: b.gpu.Unshared()}
	case h.imported:
		h.sharing = cause{Text: "it has imported this rank's window with a " + theirs.Handle}
	case h.deviceInbox == nil: // the link's reason says so
	case h.theirGPU == "":
		h.sharing = cause{Text: "it runs on a CPU"}
	case theirs.Failure != "":
		h.sharing = cause{"it cannot import this rank's window: " + theirs.Failure, !theirs.Expected}
	case ours.Failure != "":
		h.sharing = cause{"this rank cannot import its window: " + ours.Failure, !ours.Expected}
	default:
		h.sharing = cause{Text: "it shares no device window"}
	}
}

// chooseWay adds to the link's way, and finds the memory from which rows leave.
func (b *gpuBackend) chooseWay(h *handshake) error {
	p := h.session
	if h.imported {
		p.way = way{Name: wayDevice}
	}
	p.way.because(h.sharing)
	switch {
	case h.imported || !b.gpu.HasDeviceWindow():
	case p.Sent() && b.sendsDirect(p):
		p.way.Name, p.source, p.direct = p.way.Name+wayDirect, b.window, true
	default:
		if _, err := b.g.hostWindow(); err != nil {
			return err
		}
		p.way.Name, p.source = p.way.Name+wayStaged, b.g.region
	}
	return nil
}

// sendsDirect reports whether the link can send from the device window, which it then has registered.
func (b *gpuBackend) sendsDirect(p *Session) bool {
	sender, ok := p.peer.Link.(link.GPUSender)
	if !ok || b.gpu.Share() == nil || !sender.SendsFromGPU() {
		p.way.because(cause{Text: "the transport cannot send from GPU memory"})
		return false
	}
	if b.window == nil {
		region, err := sender.RegisterGPU(b.gpu, b.gpu.Window().Address, b.g.Layout.WindowBytes)
		if err != nil {
			p.way.because(cause{err.Error(), true})
			return false
		}
		b.window = region
	}
	return true
}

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
	peer := device.Peer{
		Session: p.id, View: p.View, Sent: p.Sent(), SameGPU: h.theirGPU == b.gpu.ID(),
		HostInbox: !h.imported, ReadsHost: !h.imported && !p.direct,
	}

	// What the peer writes here.
	switch {
	case h.imported:
		peer.Inbox = h.deviceInbox.memory.Address() + uintptr(h.deviceInbox.offset)
	case p.Sent():
		peer.Inbox = pin(p.Inbox, 0)
	default:
		peer.Inbox = pin(h.inbox.memory.Bytes(), h.inbox.offset)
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
