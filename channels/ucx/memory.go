package ucx

// #include "binding.h"
import "C"

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// descriptor tells a peer how to reach a region, or an inbox.
type descriptor struct {
	Address uint64
	Size    int
	Keys    [][]byte // by rail; only the first and those with a NIC have one
	Gate    uint32
	Token   uint64
	Tail    *descriptor `json:",omitempty"` // of an inbox in two regions, which has no gate
}

func (d descriptor) encode() []byte {
	packed, _ := json.Marshal(d) // it always encodes
	return packed
}

func decodeDescriptor(packed []byte) (d descriptor, err error) {
	if json.Unmarshal(packed, &d) != nil || d.Size < 1 || d.Tail != nil && d.Tail.Size < 1 {
		return d, errors.New("its description cannot be read")
	}
	return d, nil
}

type region struct {
	driver  *driver
	bytes   []byte
	handles []C.ucp_mem_h // like the keys; none on TCP, where UCX need not know of it
	shared  descriptor
	gpu     link.GPU // if the bytes are device memory
}

func (d *driver) Alloc(bytes int) (link.Region, error) {
	r := &region{driver: d, shared: descriptor{Size: bytes}}
	if d.config.Way == TCP {
		var err error
		if r.bytes, err = hostmem.Alloc(bytes); err != nil {
			return nil, err
		}
		return r, nil
	}
	defer ourCalls()()
	var made C.epm_region
	err := d.checkLocked(bytes)
	if err == nil {
		err = loggedError(C.epm_alloc(d.rails[0].context, C.size_t(bytes), &made))
	}
	if err == nil {
		err = r.adopt(made)
	}
	if err != nil {
		return nil, fmt.Errorf("UCX cannot allocate %s: %w", hostmem.Size(bytes), err)
	}
	d.holders.Add(1)
	d.registered.Add(int64(bytes))
	if err := d.checkShared(r.bytes); err != nil {
		r.Close()
		return nil, err
	}
	hostmem.PreferHugePages(r.bytes)
	return r, nil
}

// adopt makes the region what the first rail has mapped, and registers it with the other rails' NICs. If a NIC could
// not write to it, it is unmapped.
func (r *region) adopt(made C.epm_region) error {
	rails := r.driver.rails
	r.bytes, r.shared.Address = unsafe.Slice((*byte)(made.address), r.shared.Size), uint64(uintptr(made.address))
	r.handles, r.shared.Keys = make([]C.ucp_mem_h, len(rails)), make([][]byte, len(rails))
	err := r.keep(0, made)
	for i := 1; i < len(rails) && err == nil; i++ {
		if len(rails[i].nics) == 0 {
			continue
		}
		err = loggedError(C.epm_register(rails[i].context, C.uint64_t(r.shared.Address), C.size_t(r.shared.Size), r.memoryType(), &made))
		if err == nil {
			err = r.keep(i, made)
		}
	}
	if err != nil {
		r.unmap()
	}
	return err
}

// keep takes over a rail's registration, and checks it.
func (r *region) keep(rail int, made C.epm_region) error {
	defer C.ucp_rkey_buffer_release(made.key)
	r.handles[rail], r.shared.Keys[rail] = made.handle, C.GoBytes(made.key, C.int(made.key_size))
	return checkRegistered(r.shared.Keys[rail], r.driver.rails[rail].nics)
}

func (r *region) memoryType() C.ucs_memory_type_t {
	if r.gpu != nil {
		return C.UCS_MEMORY_TYPE_CUDA
	}
	return C.UCS_MEMORY_TYPE_HOST
}

// unmap ends with the first rail, which frees the memory if it allocated it.
func (r *region) unmap() {
	for i, handle := range slices.Backward(r.handles) {
		if handle != nil {
			C.ucp_mem_unmap(r.driver.rails[i].context, handle)
		}
	}
}

// onRail returns a region's handle or key for a rail, or nil if it has none.
func onRail[T any](all []T, rail int) (one T) {
	if rail < len(all) {
		return all[rail]
	}
	return one
}

func (r *region) Bytes() []byte      { return r.bytes }
func (r *region) Descriptor() []byte { return r.shared.encode() }

func (r *region) Close() {
	defer ourCalls()()
	if r.gpu != nil {
		r.closeGPU()
		return
	}
	if r.handles == nil {
		hostmem.Free(r.bytes)
		return
	}
	r.unmap()
	r.driver.registered.Add(-int64(len(r.bytes)))
	r.driver.releaseContexts()
}

// remoteKey is a peer's key, unpacked for one channel.
type remoteKey struct {
	worker *worker
	handle C.ucp_rkey_h
}

func (ch *channel) unpack(key []byte) (remoteKey, error) {
	ch.worker.mu.Lock()
	defer ch.worker.mu.Unlock()
	if ch.c == nil || ch.c.failure != C.UCS_OK || len(key) == 0 {
		return remoteKey{}, errors.New("the channel to it has closed")
	}
	defer ourCalls()()
	var handle C.ucp_rkey_h
	err := loggedError(C.ucp_ep_rkey_unpack(ch.c.ep, unsafe.Pointer(&key[0]), &handle))
	return remoteKey{ch.worker, handle}, err
}

func (k remoteKey) Close() {
	k.worker.mu.Lock()
	defer k.worker.mu.Unlock()
	defer ourCalls()()
	C.ucp_rkey_destroy(k.handle)
}

func (l *peerLink) Map(packed []byte) (link.Mapping, error) {
	if !l.Maps() {
		return nil, nil
	}
	theirs, err := decodeDescriptor(packed)
	if err != nil {
		return nil, err
	}
	err = errors.New("it has no shared-memory transport")
	for _, m := range l.driver.mappers {
		var mapped *mapping
		if mapped, err = m.mapRegion(l.firstWorker, theirs); err == nil {
			return mapped, nil
		}
	}
	if l.driver.config.Way == SHM {
		return nil, fmt.Errorf("transport shm cannot be had: UCX cannot map it: %w", err)
	}
	l.maps.Store(false)
	return nil, nil
}

// inbox is a gate for active messages. Puts need none: they have the region's key.
type inbox struct {
	driver *driver
	shared descriptor
}

func gateToken(gate *C.epm_gate) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&gate.token)) }

func (l *peerLink) OpenInbox(memory link.Region) (link.Inbox, error) {
	d, r := l.driver, memory.(*region)
	d.gateMu.Lock()
	defer d.gateMu.Unlock()
	if len(d.freeGates) == 0 {
		if d.usedGates == len(d.gates) {
			return nil, fmt.Errorf("all %d inboxes are in use", len(d.gates))
		}
		d.freeGates = append(d.freeGates, d.usedGates)
		d.usedGates++
	}
	index := d.freeGates[len(d.freeGates)-1]
	d.freeGates = d.freeGates[:len(d.freeGates)-1]

	var random [8]byte
	rand.Read(random[:])
	in := &inbox{driver: d, shared: r.shared}
	in.shared.Gate, in.shared.Token = uint32(index), binary.LittleEndian.Uint64(random[:])|1
	gate := &d.gates[index]
	gate.base, gate.size = (*C.uint8_t)(unsafe.SliceData(r.bytes)), C.uint64_t(len(r.bytes))
	clear(gate.balance[:])
	gateToken(gate).Store(in.shared.Token)
	return in, nil
}

func (l *peerLink) OpenInboxAt(memory link.Region, offset int) (link.Inbox, error) {
	tail := *memory.(*region)
	tail.bytes = tail.bytes[offset:]
	tail.shared.Address, tail.shared.Size = tail.shared.Address+uint64(offset), len(tail.bytes)
	return l.OpenInbox(&tail)
}

// splitInbox can be written only by puts, so there is nothing to close: its regions are freed.
type splitInbox descriptor

func (l *peerLink) OpenSplitInbox(head, tail link.Region) (link.Inbox, error) {
	if !l.path.puts {
		return nil, errSplitWithoutPuts
	}
	in, rest := splitInbox(head.(*region).shared), tail.(*region).shared
	in.Tail = &rest
	return in, nil
}

var errSplitWithoutPuts = errors.New("an inbox in two regions needs puts, and the link sends active messages")

func (in splitInbox) Descriptor() []byte { return descriptor(in).encode() }
func (in splitInbox) Close()             {}

func (in *inbox) Descriptor() []byte { return in.shared.encode() }

func (in *inbox) Close() {
	d := in.driver
	for _, w := range d.allWorkers() { // under each lock in turn, so that no message is still being copied
		w.mu.Lock()
		gateToken(&d.gates[in.shared.Gate]).Store(0)
		w.mu.Unlock()
	}
	d.gateMu.Lock()
	defer d.gateMu.Unlock()
	d.freeGates = append(d.freeGates, int(in.shared.Gate))
}
