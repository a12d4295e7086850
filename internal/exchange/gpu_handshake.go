package exchange

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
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

// splitTrial gives up with the reason, since an inbox in host memory will do.
func (b *gpuBackend) splitTrial(h *handshake) {
	if b.gpu.Share() == nil {
		return
	}
	if err := b.split(h.peer.Link, h.trial); err != nil {
		h.trial.held = closeFrom(h.trial.held, 1)
		h.verdict.Inbox = hostInbox(err.Error(), !errors.Is(err, device.ErrHostInboxes))
	}
}

func (b *gpuBackend) split(to link.Link, t *trial) error {
	splitter, ok := to.(link.SplitInboxes)
	if !ok {
		return errors.New("the transport cannot write to GPU memory")
	}
	bytes := b.g.Layout.CopyInboxBytes - b.g.Layout.HeadBytes
	memory, err := b.gpu.AllocForNIC(bytes)
	if err != nil {
		return err
	}
	t.held = append(t.held, memory)
	tail, err := to.(link.GPUSender).RegisterGPU(b.gpu, memory.Address(), bytes)
	if err != nil {
		return err
	}
	t.held = append(t.held, tail)
	gate, err := splitter.OpenSplitInbox(t.head, tail)
	if err == nil {
		t.gate, t.rows = gate, memory.Address()
	}
	return err
}

func (b *gpuBackend) checkProbe(address uintptr) error {
	same, err := b.gpu.CheckProbe(address)
	if err == nil && !same {
		return errors.New("a kernel found the probe of a self-test wrong or missing")
	}
	return err
}

// directSource registers the window when it is first needed.
func (b *gpuBackend) directSource(h *handshake, tested bool) link.Region {
	sender, ok := h.peer.Link.(link.GPUSender)
	switch {
	case !ok || !sender.SendsFromGPU():
		h.undirect = cause{Text: "the transport cannot send from GPU memory"}
		if checker, ok := sender.(link.GPUChecker); ok {
			h.undirect.Text += fmt.Sprint(": ", checker.CheckGPU())
		}
		return nil
	case !tested || b.gpu.Share() == nil:
		return nil
	case b.window != nil:
		return b.window
	}
	var region link.Region
	err := b.gpu.NICReachesWindow()
	if err == nil {
		region, err = sender.RegisterGPU(b.gpu, b.gpu.Window().Address, b.g.Layout.WindowBytes)
	}
	if err != nil {
		h.undirect = cause{err.Error(), true}
		return nil
	}
	b.window = region
	b.g.windows.Add(1)
	return region
}

// chooseWay adds to the link's way.
func (b *gpuBackend) chooseWay(h *handshake) {
	w := &h.session.way
	if h.imported {
		*w = way{Name: wayDevice}
	}
	w.because(h.sharing)
	switch {
	case h.imported || !b.gpu.HasDeviceWindow():
	case h.probe == probeFromGPU:
		w.OnTrial = true
	default:
		if w.Name += wayStaged; !h.maps {
			w.because(cmp.Or(h.undirect, cause{Text: "no self-test has shown that rows can leave from this rank's GPU"}))
		}
	}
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
	direct := strings.HasSuffix(p.way.Name, wayDirect)
	peer := device.Peer{
		Session: p.id, View: p.View, Sent: p.Sent(), SameGPU: h.theirGPU == b.gpu.ID(),
		HostInbox: !h.imported, ReadsHost: !h.imported && !direct,
	}
	if direct {
		p.source = b.window
	} else if peer.ReadsHost {
		if _, err := b.g.hostWindow(); err != nil {
			return err
		}
		p.source = b.g.region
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
		if h.trial != nil {
			peer.Rows = h.trial.rows - uintptr(b.g.Layout.HeadBytes)
		}
		if h.trial != nil && b.gpu.NeedsFlush() {
			peer.SignalsAt, p.relayed = wire.RelayedAt, wire.At[wire.Line](p.Inbox, wire.RelayedAt)
		}
	case h.deviceWindow != 0:
		peer.Rows, peer.TheirInbox, p.deviceInbox = h.deviceWindow, h.theirDeviceInbox, h.theirDeviceInbox
	default:
		peer.Rows, peer.TheirInbox = pin(p.Rows, 0), pin(h.theirInboxes, h.theirInboxAt)
	}
	if err == nil {
		err = b.gpu.SetPeer(p.Rank, peer)
	}
	if err == nil && p.Sent() {
		p.watchStamps(b.gpu)
	}
	return err
}
