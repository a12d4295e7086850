package cuda

import (
	"errors"
	"math"
	"slices"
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

func (e *engine) peerAt(rank int) int { return e.state.peers + rank*sizeOf[peerEntry]() }

func (e *engine) peerEntry(p device.Peer) peerEntry {
	at := func(offset int) u64 { return u64(p.Base) + u64(offset) }
	entry := peerEntry{session: u32(p.Session), line: at(p.View.Line), return_rows: u32(p.View.ReturnRows), reads: readsWindow}
	for i := range e.Areas {
		entry.outbox[i], entry.returns[i] = at(p.View.Outbox[i]), at(p.View.Returns[i])
		if p.View.Indexed {
			entry.slot_rows[i] = at(p.View.SlotRows[i])
		}
	}
	return entry
}

func (e *engine) SetPeer(rank int, p device.Peer) error {
	entry, line := e.peerEntry(p), e.window+uintptr(wire.LineAt(rank))
	entry.our_line, entry.sent = u64(line), flag(p.Sent)
	if p.ReadsHost && e.hasDeviceWindow() {
		if err := e.pinMirror(); err != nil {
			return err
		}
		entry.reads, entry.our_line = readsMirror, u64(e.mirror.Address())+u64(wire.LineAt(rank))
		if p.Direct {
			entry.reads = readsSplit
		}
	}
	e.reads[rank] = entry.reads
	var mirror [2]u64 // the first two fields of the group's state
	if rows := slices.Contains(e.reads, readsMirror); rows || slices.Contains(e.reads, readsSplit) {
		mirror = [2]u64{u64(e.mirror.Address()), u64(flag(rows))}
	}
	err := errors.Join(e.write(e.peerAt(rank), bytesOf(entry)), e.write(e.state.group, bytesOf(mirror)))
	if e.hasDeviceWindow() { // the lease in the host window is the caller's to keep
		err = errors.Join(err, upload(e.context, line+8*wire.Lease, bytesOf(u64(p.Session)), e.stream))
	}
	return err
}

func (e *engine) pinMirror() (err error) {
	if e.mirror == nil {
		if e.mirror, err = e.Pin(e.hostWindow); err == nil {
			e.onClose(func() error { e.mirror.Close(); return nil })
		}
	}
	return err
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
	local := make([]uint32, e.MaxLocal)
	for i, expert := range table.Local {
		local[i] = uint32(expert)
	}
	head := placementHead{hash: u64(table.Hash), local_experts: u32(len(table.Local))}
	image := slices.Concat(bytesOf(head), bytesOf(table.Starts...), bytesOf(local...), bytesOf(table.Replicas...))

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
	if capturing, err := e.context.IsCapturing(stream); err != nil || capturing {
		return errors.Join(err, errors.New("a placement cannot be set on a stream that is being captured"))
	}
	if err = upload(e.context, p.Address, image, stream); err == nil {
		p.Placement = table
	}
	return err
}
