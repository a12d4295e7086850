package cuda

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// write and read reach the kernels' state through our own stream, so they wait for no step.
func (e *engine) write(offset int, from []byte) error {
	return upload(e.context, e.private+uintptr(offset), from, e.stream)
}

func (e *engine) read(to []byte, offset int) error {
	return download(e.context, to, e.private+uintptr(offset), e.stream)
}

func (e *engine) Read(to []byte, from, stream uintptr) error {
	return download(e.context, to, from, stream)
}

func (e *engine) peerAt(rank int) int { return e.state.peers + rank*sizeOf[peerEntry]() }

// peerEntry has the latches decided, as they are between steps.
func (e *engine) peerEntry(p device.Peer) peerEntry {
	entry := peerEntry{
		session: u32(p.Session), inbox: u64(p.Inbox), their_inbox: u64(p.TheirInbox),
		return_rows: u32(p.View.ReturnRows), record_rows: u32(p.View.RecordRows),
		signals_at: u32(p.SignalsAt), sent: flag(p.Sent), mirrored: flag(p.ReadsHost && e.HasDeviceWindow()),
	}
	for i := range e.Areas {
		entry.outbox[i], entry.returns[i] = u64(p.Rows)+u64(p.View.Outbox[i]), u64(p.Rows)+u64(p.View.Returns[i])
		entry.share[i] = u64(p.Rows) + u64(p.View.Share[i])
		entry.step[i] = peerStep{dispatch_latch: latchAbsent, combine_latch: latchAbsent}
	}
	return entry
}

func (e *engine) SetPeer(rank int, p device.Peer) error {
	if p.SameGPU && !e.device.config.Phased { // their grids could fill it, and wait for each other's sends
		e.geometry.OneBlockWaits = true
	}
	e.geometry.HostInboxes = e.geometry.HostInboxes || p.HostInbox
	entry := e.peerEntry(p)
	e.mirrored[rank], e.sent[rank] = entry.mirrored != 0, p.Sent
	var shift, stamps u64 // the first fields of the group's state
	if slices.Contains(e.sent, true) {
		if err := e.allocateStamps(); err != nil {
			return err
		}
		stamps = u64(e.stampsAddress)
	}
	if slices.Contains(e.mirrored, true) {
		if err := e.pinMirror(); err != nil {
			return err
		}
		shift = u64(e.mirror.Address() - e.window)
	}
	return errors.Join(e.write(e.peerAt(rank), bytesOf(entry)), e.write(e.state.group, bytesOf(shift, stamps)))
}

func (e *engine) Revoke(theirInbox uintptr) error {
	return upload(e.context, theirInbox+8*wire.Revoked, bytesOf(u64(1)), e.stream)
}

func (e *engine) pinMirror() (err error) {
	if e.mirror == nil {
		if e.mirror, err = e.pinHostWindow(); err == nil {
			e.onClose(func() error { e.mirror.Close(); return nil })
		}
	}
	return err
}

func stampCount(l *wire.Layout) int { return l.Areas * l.Ranks * l.MaxTokens }

func (e *engine) allocateStamps() (err error) {
	if e.stamps == nil {
		if e.stamps, e.stampsAddress, err = allocPinned(e.context, 8*stampCount(e.Layout)); err == nil {
			e.onClose(func() error { return e.context.FreeHost(e.stamps) })
		}
	}
	return err
}

func (e *engine) Stamps(area, source int) []atomic.Uint64 {
	return wire.Slice[atomic.Uint64](e.stamps, 8*(area*e.Ranks+source)*e.MaxTokens, e.MaxTokens)
}

func (e *engine) progressAt() int { return e.state.group + int(unsafe.Offsetof(groupState{}.steps)) }

func (e *engine) Progress() (device.Progress, error) {
	words := make([]uint64, 2)
	err := e.read(bytesOf(words...), e.progressAt())
	if words[1] == math.MaxUint64 {
		words[1] = 0
	}
	return device.Progress{Steps: words[0], FailedStep: words[1]}, err
}

func (e *engine) SetProgress(p device.Progress) error {
	if p.FailedStep == 0 {
		p.FailedStep = math.MaxUint64
	}
	return e.write(e.progressAt(), bytesOf(p.Steps, p.FailedStep))
}

func (e *engine) ExpertRows(counters device.Memory) ([]uint64, error) {
	rows := make([]uint64, e.Experts)
	return rows, download(e.context, bytesOf(rows...), counters.Address, e.stream)
}

func (e *engine) Waited() ([]time.Duration, error) {
	waited := make([]time.Duration, e.Ranks)
	return waited, e.read(bytesOf(waited...), e.state.waited)
}

func (e *engine) Place(p *device.Placement, table *wire.Placement, stream uintptr) (err error) {
	local, held := make([]uint32, e.MaxLocal), make([]uint32, e.Ranks)
	for rank, experts := range table.Held {
		held[rank] = uint32(experts)
	}
	for i, expert := range table.Local {
		local[i] = uint32(expert)
	}
	head := placementHead{hash: u64(table.Hash), local_experts: u32(len(table.Local)), replicas: u32(len(table.Replicas))}
	image := slices.Concat(bytesOf(head), bytesOf(table.Starts...), bytesOf(local...), bytesOf(held...), bytesOf(table.Replicas...))

	if p.Address == 0 { // no step knows of it yet
		var at wire.Cursor
		rows, room := at.Take(8*e.Experts), at.Take(len(image)+4*(e.MaxReplicas()-len(table.Replicas)))
		base, err := e.alloc(int(at))
		if err != nil {
			return err
		}
		p.Rows.Address, p.Address, stream = base+uintptr(rows), base+uintptr(room), e.stream
		if err := e.context.Memset(p.Rows.Address, 0, 8*e.Experts, stream); err != nil {
			return err
		}
	}
	if capture, err := e.context.CaptureID(stream); err != nil || capture != 0 {
		return errors.Join(err, errors.New("a placement cannot be set on a stream that is being captured"))
	}
	if err = upload(e.context, p.Address, image, stream); err == nil {
		p.Placement = table
	}
	return err
}
