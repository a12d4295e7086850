package device

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// GPU is an engine whose kernels run later, in the order of a stream, and signal and wait by themselves.
type GPU interface {
	Engine
	link.GPU

	// Geometry says what grids suit the device and the peers. It changes only in SetPeer.
	Geometry() *Geometry
	// Launch enqueues a kernel for a step, and may be captured.
	Launch(*Call, Launch) error
	// Begin orders a new step's stream after the area's last step, and End is for after its last launch.
	Begin(*Call) error
	End(*Call) error
	// Capturing reports whether a step that began on the stream now would be captured.
	Capturing(stream uintptr) (bool, error)
	// Captured reports whether the area's step began in a capture.
	Captured(area int) bool

	// Mark opens a range for a profiler, if one is attached. The same goroutine closes it with Unmark.
	Mark(name string)
	Unmark()

	// ID is the same for engines on one physical GPU, in any process.
	ID() string
	// HasDeviceWindow reports whether the window is in device memory.
	HasDeviceWindow() bool
	// Share returns what a peer needs to Import the window. If that is nil, Unshared says why.
	Share() []byte
	Unshared() string
	// AllocShared returns zeroed device memory that peers can Import. It is for an engine that shares its window.
	AllocShared(bytes int) (Shared, error)
	// Import maps a peer's device memory of at least the given size. Its error gives the remedy, if there is one.
	Import(descriptor []byte, bytes int) (Imported, error)
	// Pin makes host memory usable by the kernels.
	Pin(host []byte) (Attachment, error)

	// NICReachesWindow says why the window was not made for GPUDirect RDMA, or is nil.
	NICReachesWindow() error
	// AllocForNIC returns device memory whose rows kernels can read once a NIC has written them.
	AllocForNIC(bytes int) (Attachment, error)
	// NeedsFlush reports whether kernels are sure to see what a NIC has written only after Flush, which waits for
	// no kernel, and which any goroutine may call.
	NeedsFlush() bool
	Flush() error
	// CheckProbe has a kernel compare what a NIC has written with the window's probe, and waits for that kernel.
	CheckProbe(address uintptr) (same bool, err error)

	// Stamps has a word for each token of this rank, or for each record of a peer. A send half stores its stamp
	// there when the rows are in place. It is for after a SetPeer with Sent.
	Stamps(area, source int) []atomic.Uint64

	// SetPeer tells the kernels of a new session, or with a zero Peer that the rank is masked.
	// It, Progress and SetProgress are for when no step is running or queued.
	SetPeer(rank int, peer Peer) error
	// Revoke ends a peer's lease, in its inbox in device memory.
	Revoke(theirInbox uintptr) error
	Progress() (Progress, error)
	SetProgress(Progress) error

	// Read copies device memory to the host after a stream's work, and waits for that.
	Read(to []byte, from, stream uintptr) error
	// Waited returns the time that kernels have waited for each rank. Any goroutine may call it.
	Waited() ([]time.Duration, error)
	// Finish waits for everything that has been enqueued on the device.
	Finish() error

	StatusBlock() StatusBlock
}

// Attachment is memory as the kernels address it.
type Attachment interface {
	Address() uintptr
	Close()
}

// Shared is device memory from AllocShared.
type Shared interface {
	Attachment
	Descriptor() []byte
}

// Imported is a peer's device memory.
type Imported interface {
	Attachment
	// Handle names the kind of handle through which it came.
	Handle() string
}

// ErrOtherHost is in the error of an Import that failed only because the memory is on another host.
var ErrOtherHost = errors.New("the two GPUs are on different hosts")

// ErrHostInboxes is from AllocForNIC, if the caller has chosen to do without it.
var ErrHostInboxes = errors.New("it was asked to keep its inboxes there")

// Peer is an active rank as the kernels see it.
type Peer struct {
	Session uint32
	// Inbox is ours for it. TheirInbox is its own for us, or if it is sent copies, where those are staged.
	Inbox, TheirInbox uintptr
	Rows              uintptr // the base of View
	View              wire.View
	SignalsAt         int // in Inbox

	HostInbox bool // Inbox is in host memory
	ReadsHost bool // it reads our rows in the host window, or is sent copies from there
	Sent      bool // it is sent copies
	SameGPU   bool
}

// Progress counts a group's steps from 1.
type Progress struct {
	Steps      uint64
	FailedStep uint64 // the earliest since the last agreement, or 0
}

// FaultKind is what kernels found wrong with a rank.
type FaultKind uint32

// The kinds of fault.
const (
	NoFault FaultKind = iota
	FaultGone
	FaultTag
	FaultPlacement
	FaultCorrupt
	FaultRevoked
	FaultOverflow
)

// Fault is what the kernels have to report about one rank.
type Fault struct {
	Kind             FaultKind
	TheirTag, OurTag uint64
	Lost             bool
}

// Stall is a kernel's long wait for one rank.
type Stall struct {
	Word int // of the signal that it needs
	// Sent has the low half of the last signal to that rank on each word of a step, from wire.Dispatch on.
	Sent [2 * wire.MaxAreas]uint32
	// Blocks says that the group sends nothing more until the wait ends, as it has one stream and no graph.
	Blocks bool
}

// StatusBlock is how the host and running kernels talk. No method calls the driver or blocks.
type StatusBlock interface {
	// SetTimeout bounds a kernel's wait for a peer that is not sent copies, when no verdict comes.
	SetTimeout(time.Duration)
	// Waiting is 0 unless a wait for the rank drags, and differs from one wait to the next.
	Waiting(rank int) uint64
	// Stalled describes a wait for the rank that has lasted for some milliseconds, if there is one.
	Stalled(rank int) (Stall, bool)
	// GiveUp ends the waits for a rank in the given session.
	GiveUp(rank int, session uint32)
	// Masked returns the last session with the rank that a kernel ended.
	Masked(rank int) uint32

	// The Take methods return what has been reported since their last call.
	TakeFault(rank int) Fault
	TakeLostTokens() []int
	TakeRefusal() error
}
