package cuda

import (
	"errors"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// engine is one group's memory on a GPU.
type engine struct {
	*wire.Layout
	device  *Device
	context *launcher.Context
	rank    int
	stream  uintptr // our own, on which no kernel ever waits
	undo    []func() error

	hostWindow []byte
	window     uintptr
	mirror     device.Attachment // hostWindow pinned, once a peer needs that of a device window
	mirrored   []bool            // by rank: whether it does
	shared     []byte            // how a peer imports a device window

	private uintptr // In, then the state
	state   stateLayout
	status  *statusBlock
	args    [wire.MaxAreas]kernelArgs

	geometry   device.Geometry
	order      [wire.MaxAreas]areaOrder
	launched   bool
	lastStream uintptr // that it was on
	discard    func(area int, serial uint64)
	retired    bool // under the device's lock
}

// stateLayout places what only kernels need, after the private memory.
type stateLayout struct {
	group, peers, waited int
	area                 [wire.MaxAreas]struct{ state, carries, firstRecord, inboxes, origins int }
	zeroed, end          int // what lies before zeroed starts as 0
}

func layOutState(l *wire.Layout) (s stateLayout) {
	at := wire.Cursor(l.PrivateBytes)
	s.group, s.peers = at.Take(sizeOf[groupState]()), at.Take(l.Ranks*sizeOf[peerEntry]())
	s.waited = at.Take(8 * l.Ranks)
	for i := range l.Areas {
		a := &s.area[i]
		a.state, a.carries = at.Take(sizeOf[areaState]()), at.Take(4*(l.Ranks+l.MaxReplicas()))
	}
	s.zeroed = int(at)
	for i := range l.Areas {
		a := &s.area[i]
		a.firstRecord, a.inboxes, a.origins = at.Take(4*(l.Ranks+1)), at.Take(8*l.Ranks), at.Take(8*l.Ranks*l.MaxTokens)
	}
	s.end = int(at)
	return s
}

// NewEngine is called by package ep.
func (d *Device) NewEngine(setup device.Setup) (device.Engine, error) {
	if d == nil {
		return nil, errors.New("the GPU is nil")
	}
	if err := d.countGroup(1); err != nil {
		return nil, err
	}
	e := &engine{
		Layout: setup.Layout, device: d, context: d.context, rank: setup.Rank, hostWindow: setup.Window,
		mirrored: make([]bool, setup.Layout.Ranks), state: layOutState(setup.Layout),
		geometry: d.geometry, discard: setup.Discard,
	}
	for _, stage := range []func() error{e.checkRoom, e.allocate, e.allocateWindow, e.createEvents, e.initialize} {
		if err := stage(); err != nil {
			return nil, errors.Join(err, e.Close())
		}
	}
	return e, nil
}

func (e *engine) onClose(undo func() error) { e.undo = append(e.undo, undo) }

// Retire lets the device close, since the caller may never end its step.
func (e *engine) Retire() {
	d := e.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.groups--
	d.retired[e], e.retired = true, true
}

func (e *engine) Close() error {
	d := e.device
	d.mu.Lock()
	retired, kept := e.retired, d.retired[e]
	if kept {
		delete(d.retired, e)
		d.groups++
	}
	d.mu.Unlock()

	var err error
	switch {
	case kept: // the caller's kernels may have been enqueued since
		err = e.Finish()
	case retired: // the device has closed, and freed it all
		return nil
	}
	return errors.Join(err, e.release(), d.countGroup(-1))
}

func (e *engine) release() (err error) {
	for _, undo := range slices.Backward(e.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (e *engine) hasDeviceWindow() bool { return e.device.config.Window == DeviceWindow }

func (e *engine) checkRoom() error {
	need := e.state.end
	if e.hasDeviceWindow() {
		need += e.WindowBytes + e.PoolBytes
	}
	free, _, err := e.context.Memory()
	if err == nil && need > free {
		err = fmt.Errorf("the group needs %s (%d bytes) on %v but %s is free: lower MaxTokens or InFlight",
			hostmem.Size(need), need, e.device, hostmem.Size(free))
	}
	return err
}

func (e *engine) alloc(bytes int) (uintptr, error) {
	address, err := e.context.Alloc(bytes)
	if err == nil {
		e.onClose(func() error { return e.context.Free(address) })
	}
	return address, err
}

func (e *engine) allocate() (err error) {
	if e.stream, err = e.device.newStream(); err != nil {
		return err
	}
	e.onClose(func() error { return e.context.DestroyStream(e.stream) })
	if e.private, err = e.alloc(e.state.end); err != nil {
		return err
	}
	if e.status, err = newStatusBlock(e.context, e.Layout); err != nil {
		return err
	}
	e.onClose(func() error { return e.context.FreeHost(e.status.memory) })
	return nil
}

func (e *engine) allocateWindow() (err error) {
	switch {
	case !e.hasDeviceWindow():
		pinned, err := e.Pin(e.hostWindow)
		if err != nil {
			return err
		}
		e.window = pinned.Address()
		e.onClose(func() error { pinned.Close(); return nil })
		return nil
	case e.Ranks > 1 && e.context.CanShare:
		window, err := e.share(e.WindowBytes)
		if err != nil {
			return err
		}
		e.window, e.shared = window.Address(), window.Descriptor()
		e.onClose(func() error { window.Close(); return nil })
		return nil
	}
	e.window, err = e.alloc(e.WindowBytes)
	return err
}

func (e *engine) initialize() error {
	err := e.context.Memset(e.private+uintptr(e.state.group), 0, e.state.zeroed-e.state.group, e.stream)
	for i := range e.Areas {
		e.args[i] = e.areaArgs(i)
		err = errors.Join(err,
			e.context.Memset(uintptr(e.args[i].counts), 0, 4*e.MaxLocal, e.stream),
			e.context.Memset(uintptr(e.args[i].sources), 0xff, 8*e.Capacity, e.stream))
	}
	inbox := e.private + uintptr(e.OwnInbox)
	self := e.peerEntry(device.Peer{Session: 1, Inbox: inbox, TheirInbox: inbox, Rows: e.window, View: e.WindowView(e.rank)})
	return errors.Join(err, e.write(e.peerAt(e.rank), bytesOf(self)), e.SetProgress(device.Progress{}))
}

func formatOf(r wire.Row) rowFormat {
	return rowFormat{payload_bytes: u32(r.PayloadBytes), scale_bytes: u32(r.ScaleBytes), scales_at: u32(r.ScalesAt), stride: u32(r.Stride)}
}

func (e *engine) areaArgs(i int) kernelArgs {
	window := func(offset int) u64 { return u64(e.window) + u64(offset) }
	private := func(offset int) u64 { return u64(e.private) + u64(offset) }
	area, state := &e.Area[i], &e.state.area[i]
	return kernelArgs{
		group: private(e.state.group), peers: private(e.state.peers), waited_ns: private(e.state.waited),
		status: u64(e.status.address), peer_status: u64(e.status.peersAddress), lost_tokens: u64(e.status.lostAddress),

		rank: u32(e.rank), ranks: u32(e.Ranks), experts: u32(e.Experts), max_local: u32(e.MaxLocal),
		topk: u32(e.TopK), max_tokens: u32(e.MaxTokens), record_words: u32(e.RecordWords),
		format: u32(e.Format), f16: flag(e.F16), local: flag(e.Local), prefer_local: flag(e.PreferLocal),
		batched: flag(e.Batched), alignment: u32(e.Alignment),
		dispatched: formatOf(e.Dispatched), output: formatOf(e.Output), returned: formatOf(e.Returned),
		capacity: u32(e.Capacity), slab_rows: u32(e.SlabRows), scale_order: u32(e.Scales), scale_words: u32(e.ScaleWords),
		scale_row_stride: u32(e.ScaleRowStride), scale_column_stride: u64(e.ScaleColumnStride), scale_slab_stride: u64(e.ScaleSlabStride),

		area:   u32(i),
		outbox: window(area.Outbox), partials: window(area.Partials), out: window(area.Out),
		in: private(area.In), in_scales: private(area.Scales), sources: private(area.Sources),
		counts: private(area.Counts), offsets: private(area.Offsets),
		slots: private(area.Slots), table: private(area.Table), slot_rows: private(area.SlotRows),
		state: private(state.state), carries: private(state.carries), first_record: private(state.firstRecord),
		inboxes: private(state.inboxes), origins: private(state.origins),
		header_at: u32(area.Header), counts_at: u32(area.SentCounts), records_at: u32(area.Records),
		reply_at: u32(area.Reply), runs_at: u32(area.Runs),
	}
}

func (e *engine) Window() device.Memory           { return device.Memory{Address: e.window} }
func (e *engine) Private() device.Memory          { return device.Memory{Address: e.private} }
func (e *engine) StatusBlock() device.StatusBlock { return e.status }
func (e *engine) Finish() error                   { return e.context.Synchronize() }

func (e *engine) Check(m device.Memory, bytes int) error {
	if m.Address == 0 {
		return fmt.Errorf("is in host memory but the group is on %v", e.device)
	}
	found, err := e.context.Pointer(m.Address)
	switch {
	case err != nil:
		return fmt.Errorf("cannot be looked up: %w", err)
	case found.Type == launcher.UnknownMemory:
		return fmt.Errorf("is at %#x, which is no GPU's memory, but the group is on %v", m.Address, e.device)
	case found.Type == launcher.DeviceMemory && !found.Managed && found.Ordinal != e.context.Ordinal:
		return fmt.Errorf("is on GPU %d but the group is on %v", found.Ordinal, e.device)
	case found.Type == launcher.DeviceMemory && found.Size > 0 && m.Address+uintptr(bytes) > found.Start+uintptr(found.Size):
		return fmt.Errorf("takes %d bytes but its allocation ends after %d", bytes, found.Start+uintptr(found.Size)-m.Address)
	}
	return nil
}
