package inproc

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// region is memory that lives until its owner and everyone who maps it or writes to it have let go.
type region struct {
	network *Network
	name    string
	bytes   []byte
	holders int   // under the network's lock
	gate    *gate // set if this is the tail of another region
}

func (d *driver) Alloc(bytes int) (link.Region, error) {
	memory, err := hostmem.Alloc(bytes)
	if err != nil {
		return nil, err
	}
	r := &region{network: d.network, name: d.network.newName(), bytes: memory, holders: 1}
	d.network.mu.Lock()
	defer d.network.mu.Unlock()
	d.network.regions[r.name] = r
	return r, nil
}

func (n *Network) hold(descriptor []byte) (*region, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r := n.regions[string(descriptor)]
	if r == nil {
		return nil, errors.New("its memory has been freed")
	}
	r.holders++
	return r, nil
}

func (r *region) Bytes() []byte      { return r.bytes }
func (r *region) Descriptor() []byte { return []byte(r.name) }

func (r *region) Close() {
	r.network.mu.Lock()
	defer r.network.mu.Unlock()
	if r.holders--; r.holders == 0 {
		delete(r.network.regions, r.name)
		if r.gate == nil {
			hostmem.Free(r.bytes)
		}
	}
}

// channel is the one channel to a peer.
type channel struct {
	driver *driver
	peer   int
	sent   atomic.Uint64

	sending sync.Mutex
	broken  bool // closed, or it has lost something
}

func (c *channel) Way() string { return "inproc" }

func (c *channel) CopyWay() string { return c.Way() }
func (c *channel) Reason() string  { return "it is in this process" }
func (c *channel) MayShare() bool  { return c.Maps() }

func (*channel) WireUp(context.Context) error { return nil }

func (c *channel) Maps() bool { return !c.driver.network.Copy }

func (c *channel) Map(descriptor []byte) (link.Mapping, error) {
	if !c.Maps() {
		return nil, nil
	}
	r, err := c.driver.network.hold(descriptor)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// inbox needs no gate: a late write lands in memory that only its writer still holds.
type inbox struct{ link.Region }

func (inbox) Close() {}

func (c *channel) OpenInbox(r link.Region) (link.Inbox, error) { return inbox{r}, nil }

func (c *channel) OpenSender(descriptor []byte) (link.Sender, error) {
	r, err := c.driver.network.hold(descriptor)
	if err != nil {
		return nil, err
	}
	return &sender{c, r}, nil
}

func (c *channel) ChannelBytes() []uint64 { return []uint64{c.sent.Load()} }

func (c *channel) Close() {
	c.sending.Lock()
	defer c.sending.Unlock()
	c.broken = true
}

type sender struct {
	channel *channel
	inbox   *region
}

func (o *sender) Send(source link.Region, spans []link.Span, signal int, value uint64) {
	c := o.channel
	c.sending.Lock()
	defer c.sending.Unlock()
	if c.broken = c.broken || c.driver.dead.Load() || c.driver.network.isCut(c.driver.rank, c.peer); c.broken {
		return
	}
	if g := o.inbox.gate; g != nil {
		g.Lock()
		defer g.Unlock()
		if g.shut {
			return
		}
	}
	for _, s := range spans {
		c.sent.Add(uint64(copy(o.inbox.bytes[s.To:][:s.Bytes], source.Bytes()[s.From:][:s.Bytes])))
	}
	if value != 0 {
		wire.At[atomic.Uint64](o.inbox.bytes, 8*signal).Store(value)
	}
}

func (o *sender) Idle() bool { return true }
func (o *sender) Close()     { o.inbox.Close() }
