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
