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

	hostWindow    func() ([]byte, error)
	window        uintptr
	mirror        device.Attachment // hostWindow pinned, once a peer needs that of a device window
	mirrored      []bool            // by rank: whether it does
	shared        []byte            // how a peer imports a device window
	forNIC        bool              // the window was made for GPUDirect RDMA
	sent          []bool            // by rank: whether it is sent copies
	stamps        []byte            // pinned, once any is
	stampsAddress uintptr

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
	piecesDone, probed   int
	area                 [wire.MaxAreas]struct{ state, carries, firstRecord, inboxes, origins int }
	zeroed, end          int // what lies before zeroed starts as 0
}

func layOutState(l *wire.Layout) (s stateLayout) {
	at := wire.Cursor(l.PrivateBytes)
	s.group, s.peers = at.Take(sizeOf[groupState]()), at.Take(l.Ranks*sizeOf[peerEntry]())
	s.waited, s.piecesDone, s.probed = at.Take(8*l.Ranks), at.Take(4*stampCount(l)), at.Take(4)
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
		Layout: setup.Layout, device: d, context: d.context, rank: setup.Rank, hostWindow: setup.HostWindow,
		mirrored: make([]bool, setup.Layout.Ranks), sent: make([]bool, setup.Layout.Ranks), state: layOutState(setup.Layout),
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

func (e *engine) HasDeviceWindow() bool { return e.device.config.Window == DeviceWindow }

func (e *engine) checkRoom() error {
	need := e.state.end
	if e.HasDeviceWindow() {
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

func (e *engine) pinHostWindow() (device.Attachment, error) {
	window, err := e.hostWindow()
	if err != nil {
		return nil, err
	}
	return e.Pin(window)
}

func (e *engine) allocateWindow() (err error) {
	switch {
	case !e.HasDeviceWindow():
		pinned, err := e.pinHostWindow()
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
		e.window, e.shared, e.forNIC = window.Address(), window.Descriptor(), window.memory.ForNIC
		e.onClose(func() error { window.Close(); return nil })
		return upload(e.context, e.window+uintptr(e.Probe), wire.Probe(), e.stream)
	}
	e.window, err = e.alloc(e.WindowBytes)
	return err
}

func (e *engine) initialize() error {
	fill := func(from, to int, value byte) error {
		return e.context.Memset(e.private+uintptr(from), value, to-from, e.stream)
	}
	err := errors.Join(fill(e.state.group, e.state.zeroed, 0), fill(e.NoRoutes, e.NoRoutes+e.Routes.Counts, 0))
	for i := range e.Areas {
		e.args[i] = e.areaArgs(i)
		area := &e.Area[i] // each of these sections ends where the next begins
		err = errors.Join(err, fill(area.Counts, area.Offsets, 0), fill(area.InExperts, area.InWeights, 0xff), fill(area.Sources, area.Scales, 0xff))
	}
	inbox := e.private + uintptr(e.OwnInbox)
	self := e.peerEntry(device.Peer{Session: 1, Inbox: inbox, TheirInbox: inbox, Rows: e.window, View: e.WindowView(e.rank, e.rank)})
	if e.StreamOnly {
		for i := range e.Areas {
			self.share[i] = u64(e.private) + u64(e.Area[i].OwnShare)
		}
	}
	return errors.Join(err, e.write(e.peerAt(e.rank), bytesOf(self)), e.SetProgress(device.Progress{}))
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
