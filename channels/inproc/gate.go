package inproc

import (
	"sync"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

// gate stops writes to an inbox whose region stays in use. It is locked for the length of a write.
type gate struct {
	sync.Mutex
	shut bool
}

type gatedInbox struct{ *region }

func (c *channel) OpenInboxAt(r link.Region, offset int) (link.Inbox, error) {
	n := c.driver.network
	tail := &region{network: n, name: n.newName(), bytes: r.Bytes()[offset:], holders: 1, gate: &gate{}}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.regions[tail.name] = tail
	return gatedInbox{tail}, nil
}

func (in gatedInbox) Close() {
	in.gate.Lock()
	in.gate.shut = true
	in.gate.Unlock()
	in.region.Close()
}
