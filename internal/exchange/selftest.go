package exchange

import (
	"bytes"
	"fmt"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// A transport may accept GPU memory that its NIC cannot reach, so nothing is sent from or to a GPU on its word.
// Each direction of a session has a self-test, which takes no round of the handshake beyond the three:
//
//	offer    the receiver opens a trial inbox, with its rows in device memory if it can
//	answer   the sender has put the probe there from the window that it would send from: to the head, and to the rows
//	last     the receiver has checked the head on the host and the rows with a kernel, and gives its verdict

// probeTimeout bounds the wait for a probe that its sender has already handed to the channels.
const probeTimeout = 2 * time.Second

// trialOffer describes a trial inbox.
type trialOffer struct {
	Inbox []byte
	Split bool `json:",omitempty"` // it has rows, in device memory
}

// probeSource says from which memory a probe was sent.
type probeSource int

const (
	noProbe probeSource = iota
	probeFromHost
	probeFromGPU
)

// verdict is what a receiver has made of a probe.
type verdict struct {
	Failure string `json:",omitempty"` // why the sender must not send from its GPU
	Inbox   cause  `json:",omitzero"`  // where its rows will land, if the receiver could have had them on its GPU
}

// trial is an inbox on trial. One that is split and passes becomes the session's.
type trial struct {
	head link.Region
	rows uintptr // in device memory, or 0
	gate link.Inbox
	held []interface{ Close() }
}

// Close may be called again.
func (t *trial) Close() { t.held = closeFrom(t.held, 0) }

// offerTrial opens a trial inbox, if the link may be able to reach GPU memory.
func (h *handshake) offerTrial(offer *greeting) (err error) {
	l := h.peer.Link
	if sender, ok := l.(link.GPUSender); !ok || l.Maps() || !sender.SendsFromGPU() {
		return nil
	}
	t := &trial{}
	if t.head, err = h.g.driver.Alloc(h.g.Layout.HeadBytes); err != nil {
		return h.explain("inbox for", err)
	}
	h.session.hold(t)
	h.trial, t.held = t, append(t.held, t.head)
	if h.g.backend.splitTrial(h); t.gate == nil {
		if t.gate, err = l.OpenInbox(t.head); err != nil {
			return h.explain("inbox for", err)
		}
	}
	t.held = append(t.held, t.gate)
	offer.Trial = trialOffer{t.gate.Descriptor(), t.rows != 0}
	return nil
}

// sendProbe takes part in the peer's self-test, if there is anything to learn from it.
func (h *handshake) sendProbe(offer *trialOffer) (_ probeSource, err error) {
	g, l := h.g, h.g.Layout
	if h.maps || h.deviceWindow != 0 {
		return noProbe, nil
	}
	source, from := g.backend.directSource(h, offer.Inbox != nil), probeFromGPU
	if source == nil {
		if !offer.Split {
			return noProbe, nil
		}
		window, err := g.hostWindow()
		if err != nil {
			return noProbe, err
		}
		copy(window[l.Probe:], wire.Probe())
		source, from = g.region, probeFromHost
	}
	probe := prober{&Session{Rank: h.peer.Rank, g: g, peer: h.peer}}
	if probe.sender, err = h.peer.Link.OpenSender(offer.Inbox); err != nil {
		h.undirect = cause{"the self-test could not start: " + err.Error(), true}
		return noProbe, nil
	}
	h.session.hold(probe)
	spans := []link.Span{{From: l.Probe, To: l.HostProbe, Bytes: wire.ProbeBytes}}
	if offer.Split {
		spans = append(spans, link.Span{From: l.Probe, To: l.DeviceProbe, Bytes: wire.ProbeBytes})
	}
	probe.sender.Send(source, spans, wire.Probed, h.probeSignal())
	g.driver.Release()
	return from, nil
}

// prober is a session that only sends the probe.
type prober struct{ *Session }

func (p prober) Close() {
	p.g.flush([]*Session{p.Session})
	p.sender.Close()
}

func (h *handshake) probeSignal() uint64 { return wire.NextSignal(wire.FirstSignal(h.session.id)) }

// judgeProbe ends this rank's self-test. It leaves the trial inbox only if that is to be the session's.
func (h *handshake) judgeProbe(from probeSource) error {
	t, l, v := h.trial, h.g.Layout, &h.verdict
	if t == nil {
		return nil
	}
	if h.imported {
		v.Inbox = cause{}
	}
	split := t.rows != 0
	var problem string
	switch {
	case from == noProbe:
		problem = "no self-test was run"
	case !h.awaitProbe():
		if err := h.peer.Err(); err != nil {
			return err
		}
		v.Failure = "the probe of a self-test did not arrive in time"
		problem, h.trial = v.Failure, nil // it stays open until the session ends, since the probe may yet land
		if h.session.registered += l.HeadBytes; split {
			h.session.registered += l.CopyInboxBytes - l.HeadBytes
		}
	case !bytes.Equal(t.head.Bytes()[l.HostProbe:][:wire.ProbeBytes], wire.Probe()):
		if from == probeFromHost {
			return fmt.Errorf("the bytes that rank %d sent to rank %d in a self-test arrived wrong", h.peer.Rank, h.g.Rank)
		}
		v.Failure = "the probe of a self-test arrived wrong"
		problem = v.Failure
	case split:
		err := h.g.backend.checkProbe(t.rows + uintptr(l.DeviceProbe-l.HeadBytes))
		if err == nil {
			v.Inbox = cause{Text: "rows land in its GPU's memory, where a kernel has checked a probe"}
			return nil
		}
		problem = err.Error() + gpuDirectRemedy
	}
	if split && !h.imported && (v.Failure == "" || from != probeFromGPU) {
		v.Inbox = hostInbox(problem, true)
	}
	if h.trial != nil {
		t.Close()
	}
	h.trial = nil
	return nil
}

const gpuDirectRemedy = ": GPUDirect RDMA needs nvidia-peermem or dma-buf, and neither ACS nor an IOMMU between the NIC and the GPU"

// blameSelfTest adds to the error of a connection that ended while probes travelled. A NIC that is refused GPU
// memory may break the channel, and then there is nothing to fall back on.
func (h *handshake) blameSelfTest(why error) error {
	if h.probe == noProbe || h.session.active.Load() || h.peer.Err() == nil {
		return why
	}
	return fmt.Errorf("%w, during a self-test of GPUDirect RDMA: if that repeats, keep the windows in host memory", why)
}

func hostInbox(why string, fallback bool) cause {
	return cause{"rows land in its host memory, since " + why, fallback}
}

// awaitProbe waits only for what the peer has already sent, so ranks cannot wait for each other here. Probes
// travel side by side, so once one has had the whole timeout the others of that call get little more.
func (h *handshake) awaitProbe() bool {
	g, call := h.g, &h.g.members.call
	defer g.driver.Release()
	limit := min(probeTimeout, g.mesh.Timeout()/4)
	if call.probeWasLate {
		limit /= 16
	}
	signal := &wire.At[wire.Line](h.trial.head.Bytes(), 0)[wire.Probed]
	for start := mesh.Now(); ; {
		waited := mesh.Now() - start
		if signal.Load() == h.probeSignal() {
			return true
		}
		if waited > limit || h.peer.Err() != nil || call.ctx.Err() != nil {
			call.probeWasLate = call.probeWasLate || waited > limit
			return false
		}
		if !g.driver.Poll() {
			mesh.Pause(waited, g.driver.InProcess())
		}
	}
}
