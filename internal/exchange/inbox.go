package exchange

import (
	"fmt"
	"sync/atomic"

	"github.com/epmesh/epmesh/internal/hostmem"
	"github.com/epmesh/epmesh/internal/wire"
)

// block is host or device memory that peers can map.
type block interface {
	Descriptor() []byte
	Close()
}

// pool hands out inboxes, none of them twice: a rank that was stopped may wake and write to its old one.
//
// They come from slabs with room for every peer. A mapping for each session would be more System V segments
// than a host of 64 ranks has, and on a GPU would take 2 MiB each. A slab goes when its last session does.
type pool[B block] struct {
	layout  *wire.Layout
	alloc   func(bytes int) (B, error) // of zeroed memory
	current *slab[B]
	slabs   atomic.Int64
}

type slab[B block] struct {
	pool    *pool[B]
	memory  B
	used    int // bytes
	holders int // its inboxes, and the pool while it is the current one
}

// inbox is one session's part of a slab.
type inbox[B block] struct {
	*slab[B]
	offset int
}

// refill sees to it that the current slab has room, unless there can be no peer.
func (p *pool[B]) refill() error {
	size := p.layout.PoolBytes
	if size == 0 || p.current != nil && p.current.used < size {
		return nil
	}
	memory, err := p.alloc(size)
	if err != nil {
		return fmt.Errorf("allocating inboxes of %s: %w", hostmem.Size(size), err)
	}
	p.close()
	p.current = &slab[B]{pool: p, memory: memory, holders: 1}
	p.slabs.Add(1)
	return nil
}

func (p *pool[B]) take() (*inbox[B], error) {
	if err := p.refill(); err != nil {
		return nil, err
	}
	in := &inbox[B]{p.current, p.current.used}
	in.used += p.layout.InboxBytes
	in.holders++
	return in, nil
}

// bytes returns the size of all slabs. Any goroutine may call it.
func (p *pool[B]) bytes() int { return int(p.slabs.Load()) * p.layout.PoolBytes }

func (p *pool[B]) close() {
	if p.current != nil {
		p.current.Close()
		p.current = nil
	}
}

// Close gives up one hold on the slab.
func (s *slab[B]) Close() {
	if s.holders--; s.holders == 0 {
		s.memory.Close()
		s.pool.slabs.Add(-1)
	}
}
