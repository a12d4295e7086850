package device

import (
	"time"

	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// Queue is an engine whose kernels run later, in the order of a stream, and signal and wait by themselves.
// The methods that take a Call only enqueue, and may be captured. None may be called after Close.
type Queue interface {
	Engine
	link.GPU

	DispatchSend(*Call) error
	DispatchReceive(*Call) error
	CopyOutputs(*Call) error
	CombineSend(*Call) error
	CombineReceive(*Call) error

	// Share returns what a peer needs to Import the window, or nil if the window is in host memory.
	Share() []byte
	// Import maps a peer's device window of the given size. It returns nil if that is out of reach.
	Import(descriptor []byte, bytes int) Attachment
	// Pin makes host memory readable by the kernels.
	Pin(host []byte) (Attachment, error)

	// SetPeer tells the kernels of a new session, or with a zero Peer that the rank is masked.
	// It, Progress and SetProgress are for when no step is running or queued.
	SetPeer(rank int, peer Peer) error
	Progress() (Progress, error)
	SetProgress(Progress) error

	// Waited returns the time that kernels have waited for each rank. Any goroutine may call it.
	Waited() ([]time.Duration, error)
	// Finish waits for everything that has been enqueued on the device.
	Finish() error

	StatusBlock() StatusBlock
}

// Attachment is a peer's memory as the kernels address it.
type Attachment interface {
	Address() uintptr
	Close()
}

// Peer is an active rank as the kernels see it.
type Peer struct {
	Session   uint32
	Base      uintptr // of View
	View      wire.View
	ReadsHost bool // it reads our host window, or is sent copies from there
	Sent      bool // with ReadsHost: it is sent copies
	Direct    bool // with Sent: its rows are sent from the device window, so only the routes need be there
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
)

// Fault is what the kernels have to report about one rank.
type Fault struct {
	Kind             FaultKind
	TheirTag, OurTag uint64
	Lost             bool
}

// StatusBlock is how the host and running kernels talk. No method calls the driver or blocks.
type StatusBlock interface {
	// SetTimeout bounds a kernel's wait for a peer that is not sent copies, when no verdict comes.
	SetTimeout(time.Duration)
	// Waiting is 0 unless a wait for the rank drags, and differs from one wait to the next.
	Waiting(rank int) uint64
	// GiveUp ends the waits for a rank in the given session.
	GiveUp(rank int, session uint32)
	// Masked returns the last session with the rank that a kernel ended.
	Masked(rank int) uint32

	// The Take methods return what has been reported since their last call.
	TakeFault(rank int) Fault
	TakeLostTokens() []int
	TakeRefusal() error
}
