// Package link is what a transport gives the mesh. It knows nothing of MoE.
package link

import (
	"context"
	"log/slog"
	"net"
)

// Options are what a transport is told when it opens.
type Options struct {
	Rank     int
	Peers    int          // that it starts with
	MaxPeers int          // that it can ever have
	Logger   *slog.Logger // never nil
}

// Fallible is a Driver on a network that may be set up wrongly.
type Fallible interface {
	// CheckReady returns why the driver must not connect to any peer now, if it must not.
	CheckReady() error
	// Advice says what to check when a peer's control connection works and its channels do not.
	Advice() string
}

// Setting is something that all ranks must agree on.
type Setting struct{ Name, Value string }

// Driver is one rank's open transport. It is safe for concurrent use.
type Driver interface {
	Settings() []Setting

	// Listen accepts control connections, and returns the addresses to publish for them.
	Listen() (net.Listener, []string, error)
	// Reachable picks, from a peer's published addresses, those that are worth dialling from here.
	Reachable(addresses []string) []string
	Dial(ctx context.Context, address string) (net.Conn, error)

	// CheckRoom returns why this process could not connect to so many more peers at once, if it could not.
	// Opening has made sure of the peers that it starts with.
	CheckRoom(peers int) error

	// WorkerAddress is what a peer needs for Connect.
	WorkerAddress() []byte
	// Connect opens the channels to a peer. If one fails later, broken is called from a new goroutine.
	Connect(ctx context.Context, rank int, workerAddress []byte, broken func(error)) (Link, error)

	// Alloc returns zeroed memory that peers can map or write to.
	Alloc(bytes int) (Region, error)

	// Poll moves queued and arriving bytes on the caller's thread, and reports whether any moved.
	// A background thread does the same when nobody has polled for a few milliseconds, or after Release.
	Poll() bool
	Release()

	// InProcess reports whether peers are goroutines of this process.
	InProcess() bool

	// Close may be called once every link and mapping is closed. A region that is still open stays valid until
	// its own Close.
	Close()
}

// Mapping is a stretch of memory. It stays valid until Close, whatever becomes of its link or its owner.
type Mapping interface {
	Bytes() []byte
	Close()
}

// Region is memory from Alloc.
type Region interface {
	Mapping
	Descriptor() []byte
}

// Link is the channels to one peer.
type Link interface {
	// WireUp introduces the two ends of each channel. Call it first, once the peer's Connect has returned too.
	WireUp(context.Context) error

	// Way names how bytes are sent: shm, tcp, rma or inproc.
	Way() string
	// CopyWay names how a Sender sends, which is the same unless the link maps.
	CopyWay() string
	// Reason says in a few words why the way is what it is.
	Reason() string

	// MayShare reports whether the transport's settings let the two ranks share GPU memory, if their GPUs can.
	MayShare() bool
	// Maps reports whether Map is expected to give a mapping.
	Maps() bool
	// Map maps one of the peer's regions. It returns nil and no error if this link sends instead.
	Map(descriptor []byte) (Mapping, error)

	// OpenInbox lets the peer write to a region, until the inbox is closed.
	OpenInbox(Region) (Inbox, error)
	// OpenInboxAt opens the part of a region from an offset on, which must be a multiple of 8. Peers that
	// are given different offsets can write to one region, each with signals of its own.
	OpenInboxAt(r Region, offset int) (Inbox, error)
	// OpenSender prepares to write to one of the peer's inboxes.
	OpenSender(descriptor []byte) (Sender, error)

	// ChannelBytes returns the payload that each channel has sent.
	ChannelBytes() []uint64

	// Close discards what is queued. When it returns, no source of a send is being read any more.
	Close()
}

// Inbox is a peer's permission to write to a region. The region must be freed, not reused, afterwards:
// a one-sided write that is already on its way cannot be called back.
type Inbox interface {
	Descriptor() []byte
	Close()
}

// Signals is the number of 8-byte words at the start of an inbox that can be signalled.
const Signals = 8

// Span is a run of bytes to send: offsets in the source region and in the inbox.
type Span struct{ From, To, Bytes int }

// Sender writes to one inbox. One goroutine at a time may send.
type Sender interface {
	// Send queues spans of source, striped over the channels, and returns without waiting. Unless value
	// is 0, the inbox's word number signal becomes value once those spans have arrived, together with all
	// that were queued for that word before. A word may be used again when the peer has seen it change.
	// The source must stay as it is until then, or until Idle.
	Send(source Region, spans []Span, signal int, value uint64)

	// Idle reports whether everything queued has left this rank, or been discarded.
	Idle() bool

	// Close may be called when the sender is idle.
	Close()
}

// Append adds a span to a list, merging it with the last one if they adjoin on both sides.
func Append(spans []Span, s Span) []Span {
	if s.Bytes == 0 {
		return spans
	}
	if n := len(spans); n > 0 {
		if last := &spans[n-1]; last.From+last.Bytes == s.From && last.To+last.Bytes == s.To {
			last.Bytes += s.Bytes
			return spans
		}
	}
	return append(spans, s)
}
