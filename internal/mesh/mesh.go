// Package mesh is the inside of a channels.Mesh: who is connected, the control messages between
// ranks, and the judgement of a peer that is late. It knows nothing of MoE.
//
// Each pair of ranks has one control connection beside its channels. It carries the handshake, small
// messages and probes, never payload, so a full channel cannot make a rank look dead.
package mesh

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// Linger is the longest that anything waits for a peer while closing.
const Linger = time.Second

// Config is a checked channels.Config.
type Config struct {
	Rank, MaxRanks int
	Members        []int // sorted, with Rank among them
	Store          rendezvous.Store
	Secret         string
	Timeout        time.Duration
	Logger         *slog.Logger
}

// Handler takes the messages of one topic. It runs on the peer's reader, so later messages wait for it.
type Handler func(from *Peer, body []byte)

// Mesh is one rank's connections. It is safe for concurrent use.
type Mesh struct {
	config   Config
	driver   link.Driver
	settings []link.Setting
	token    string // of this incarnation; a caller must know it
	record   []byte // as published
	listener net.Listener

	ctx    context.Context // ends when the mesh closes
	cancel context.CancelFunc
	work   sync.WaitGroup
	closed sync.Once

	timeout   atomic.Int64
	waits     atomic.Int32   // waits that drag, on all ranks
	waitsOn   []atomic.Int32 // and by rank
	handlers  sync.Map       // topic to Handler
	watches   sync.Map       // topic to *Watch
	summoners sync.Map       // group to Summoner
	badSecret atomic.Bool    // a caller has been turned away for it
	mu        sync.Mutex
	slots     []slot
	changed   chan struct{} // closed and replaced when a slot changes
	users     map[string]func()
	isClosing bool
}

// slot is what is known of one rank number.
type slot struct {
	peer               *Peer // the latest connection, perhaps a failed one
	dialing, accepting bool
	opening            bool   // its channels
	failure            *error // of the last attempt at that
	refusal            error
	refusals           int
}

// Open publishes this rank and connects it to the members. It takes over the driver, also on failure.
func Open(ctx context.Context, config Config, driver link.Driver) (*Mesh, error) {
	m := &Mesh{
		config: config, driver: driver, token: rand.Text(),
		waitsOn: make([]atomic.Int32, config.MaxRanks), slots: make([]slot, config.MaxRanks),
		changed: make(chan struct{}), users: map[string]func(){},
	}
	m.settings = append([]link.Setting{
		{Name: "wire version", Value: strconv.Itoa(wire.Version)},
		{Name: "MaxRanks", Value: strconv.Itoa(config.MaxRanks)},
	}, driver.Settings()...)
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.SetTimeout(config.Timeout)

	listener, addresses, err := driver.Listen()
	if err == nil {
		m.listener = listener
		m.work.Go(m.accept)
		err = m.publish(ctx, addresses)
	}
	if err == nil {
		// A peer may have called, and been refused or left, the moment the record was there.
		_, faults := m.awaitSince(ctx, config.Members, make([]slot, config.MaxRanks))
		err = faults.Err()
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Rank is this rank's number.
func (m *Mesh) Rank() int { return m.config.Rank }

// MaxRanks is the bound on rank numbers.
func (m *Mesh) MaxRanks() int { return m.config.MaxRanks }

// Members are the ranks that the mesh was opened with. The caller must not change them.
func (m *Mesh) Members() []int { return m.config.Members }

// Driver is the open transport.
func (m *Mesh) Driver() link.Driver { return m.driver }

// Logger is never nil.
func (m *Mesh) Logger() *slog.Logger { return m.config.Logger }

// Timeout is how long a peer may be late without being blocked on a third rank.
func (m *Mesh) Timeout() time.Duration { return time.Duration(m.timeout.Load()) }

// SetTimeout also applies to waits in progress.
func (m *Mesh) SetTimeout(timeout time.Duration) { m.timeout.Store(int64(timeout)) }

// CheckRanks refuses rank numbers outside the mesh's capacity.
func (m *Mesh) CheckRanks(ranks ...int) error {
	for _, rank := range ranks {
		if rank < 0 || rank >= m.MaxRanks() {
			return fmt.Errorf("rank %d is outside 0..%d (MaxRanks is %d)", rank, m.MaxRanks()-1, m.MaxRanks())
		}
	}
	return nil
}

// Peer returns the latest connection to a rank, which may have failed, or nil if there never was one.
func (m *Mesh) Peer(rank int) *Peer {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.slots[rank].peer
}

// Peers returns the connections that work, in rank order.
func (m *Mesh) Peers() []*Peer {
	m.mu.Lock()
	defer m.mu.Unlock()
	var peers []*Peer
	for _, s := range m.slots {
		if s.peer != nil && s.peer.Err() == nil {
			peers = append(peers, s.peer)
		}
	}
	return peers
}

// Handle gives a topic's messages to h, first those that have been waiting. A nil h ends that.
func (m *Mesh) Handle(topic string, h Handler) {
	if h == nil {
		m.handlers.Delete(topic)
		return
	}
	m.handlers.Store(topic, h)
	for _, p := range m.Peers() {
		p.deliver(topic)
	}
}

// Use registers something that lives on the mesh under a name of its own. If it is still there when the
// mesh closes, stop is called first; stop, or the user's own closing, must call the function returned.
func (m *Mesh) Use(name string, stop func()) (leave func(), err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isClosing {
		return nil, fmt.Errorf("the mesh is %w", ErrClosed)
	}
	if m.users[name] != nil {
		return nil, Explain(ErrBadInput, "%s is already open on this mesh", name)
	}
	m.users[name] = stop
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.users, name)
	}, nil
}

// Close closes the mesh's users, takes leave of the peers and withdraws from the store.
func (m *Mesh) Close() { m.closed.Do(m.shutDown) }

func (m *Mesh) shutDown() {
	m.mu.Lock()
	m.isClosing = true
	var stops []func()
	for _, stop := range m.users {
		stops = append(stops, stop)
	}
	m.mu.Unlock()
	for _, p := range m.Peers() { // before they hear from a user that closes, and look for this rank's successor
		p.Send(topicLeaving, nil)
	}
	var stopping sync.WaitGroup // side by side, since one may wait for a GPU on which another's kernel waits
	for _, stop := range stops {
		stopping.Go(stop)
	}
	stopping.Wait()

	m.cancel()
	if m.listener != nil {
		m.listener.Close()
	}
	m.work.Go(m.withdraw)

	// A peer hangs up once it has dealt with all that we sent. Until then our channels must stay open.
	peers := m.Peers()
	for _, p := range peers {
		p.Send(topicBye, nil)
	}
	linger, cancel := context.WithTimeout(context.Background(), Linger)
	defer cancel()
	for _, p := range peers {
		select {
		case <-p.Done():
		case <-linger.Done():
		}
		p.fail(ErrClosed, "")
	}
	m.work.Wait()
	m.driver.Close()
}

// update changes a slot and wakes those who wait for one.
func (m *Mesh) update(rank int, change func(*slot)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.slots[rank])
	close(m.changed)
	m.changed = make(chan struct{})
}

// Compare returns an error for the first setting in which a peer differs from this rank.
func Compare(rank int, ours []link.Setting, peer int, theirs []link.Setting) error {
	for _, our := range ours {
		value := "unset"
		if i := slices.IndexFunc(theirs, func(s link.Setting) bool { return s.Name == our.Name }); i >= 0 {
			value = theirs[i].Value
		}
		if value != our.Value {
			return Explain(ErrMismatch, "rank %d has %s %s but rank %d has %s", peer, our.Name, value, rank, our.Value)
		}
	}
	return nil
}

func isRefusal(err error) bool { return errors.Is(err, ErrMismatch) || errors.Is(err, errNoRoom) }
