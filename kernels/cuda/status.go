package cuda

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// statusBlock is pinned host memory that running kernels and the host both use.
type statusBlock struct {
	experts int
	memory  []byte
	group   *groupStatus
	peers   []peerStatus
	lost    []uint32 // by token

	unordered atomic.Bool // steps have been on several streams, or in a graph

	address, peersAddress, lostAddress uintptr
}

func newStatusBlock(context *launcher.Context, l *wire.Layout) (m *statusBlock, err error) {
	var at wire.Cursor
	group, peers, lost := at.Take(sizeOf[groupStatus]()), at.Take(l.Ranks*sizeOf[peerStatus]()), at.Take(4*wire.MaxTokens)
	m = &statusBlock{experts: l.Experts}
	if m.memory, m.address, err = allocPinned(context, int(at)); err != nil {
		return nil, err
	}
	m.group, m.peers = wire.At[groupStatus](m.memory, group), wire.Slice[peerStatus](m.memory, peers, l.Ranks)
	m.lost = wire.Slice[uint32](m.memory, lost, wire.MaxTokens)
	m.peersAddress, m.lostAddress = m.address+uintptr(peers), m.address+uintptr(lost)
	return m, nil
}

func load32(word *u32) uint32 { return atomic.LoadUint32((*uint32)(word)) }
func load64(word *u64) uint64 { return atomic.LoadUint64((*uint64)(word)) }

// take32 returns a word and clears it. It writes only if there is something to clear.
func take32(word *uint32) uint32 {
	if atomic.LoadUint32(word) == 0 {
		return 0
	}
	return atomic.SwapUint32(word, 0)
}

func take64(word *u64) uint64 {
	if load64(word) == 0 {
		return 0
	}
	return atomic.SwapUint64((*uint64)(word), 0)
}

func (m *statusBlock) SetTimeout(timeout time.Duration) {
	if load64(&m.group.timeout_ns) != uint64(timeout) {
		atomic.StoreUint64((*uint64)(&m.group.timeout_ns), uint64(timeout))
	}
}

func (m *statusBlock) Waiting(rank int) uint64 {
	waiting := &m.peers[rank].waiting
	return uint64(load32(&waiting[0]))<<32 | uint64(load32(&waiting[1]))
}

func (m *statusBlock) Stalled(rank int) (stall device.Stall, found bool) {
	p, wait := &m.peers[rank], m.Waiting(rank)
	for area := range p.stalled {
		if half := int(load32(&p.stalled[area])); half != 0 && (!found || half == wire.Dispatch) {
			stall.Word, found = half+area, true
		}
	}
	for i := range stall.Sent {
		stall.Sent[i] = load32(&p.sent[i])
	}
	stall.Blocks = !m.unordered.Load()
	return stall, found && wait != 0 && wait == m.Waiting(rank)
}

func (m *statusBlock) GiveUp(rank int, session uint32) {
	atomic.StoreUint32((*uint32)(&m.peers[rank].verdict), session)
}

func (m *statusBlock) Masked(rank int) uint32 { return load32(&m.peers[rank].masked) }

func (m *statusBlock) TakeFault(rank int) device.Fault {
	p := &m.peers[rank]
	fault := device.Fault{Lost: take32((*uint32)(&p.lost)) != 0, Kind: device.FaultKind(take32((*uint32)(&p.fault)))}
	fault.TheirTag, fault.OurTag = load64(&p.their_tag), load64(&p.our_tag)
	return fault
}

func (m *statusBlock) TakeLostTokens() (tokens []int) {
	if take32((*uint32)(&m.group.any_lost)) == 0 {
		return nil
	}
	for token := range m.lost {
		if take32(&m.lost[token]) != 0 {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

func (m *statusBlock) TakeRefusal() (err error) {
	if slot := int(take64(&m.group.bad_slot)) - 1; slot >= 0 {
		err = device.BadID(slot/wire.MaxTopK, slot%wire.MaxTopK, int64(load64(&m.group.bad_id)), m.experts)
	}
	if count := take64(&m.group.bad_count); count != 0 {
		err = errors.Join(err, device.BadCount(int32(count), int(count<<1>>33)))
	}
	if take32((*uint32)(&m.group.bad_routes)) != 0 {
		err = errors.Join(err, device.ErrOverwritten)
	}
	if rows := take64(&m.group.bad_rows); rows != 0 {
		err = errors.Join(err, device.BadRows(int(rows>>32), int(uint32(rows))))
	}
	return err
}
