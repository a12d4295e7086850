package exchange

import (
	"context"
	"errors"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/wire"
)

// dragging is how long a wait lasts before it gets a watchdog.
const dragging = 500 * time.Microsecond

// arrival is what a wait has found out about one peer.
type arrival int

const (
	awaited arrival = iota
	arrived
	withheld
	failed
)

func (p *Session) look(word int) arrival {
	barrier := word == wire.Barrier // it needs no lease, so a peer may mask us as soon as it has passed
	if barrier {
		word += p.barriers % 2
	}
	cause := p.cause() // first, since a peer may signal and then leave
	got := p.theirs[word].Load()
	switch {
	case !wire.SameSignal(got, p.sent[word]) || !barrier && !p.leased():
		if cause != nil {
			return failed
		}
		return awaited // after a revoked lease the reason follows
	case cause == nil && p.sender != nil && !p.sender.Idle():
		return awaited // our own data has not left, and nobody else would hurry it
	case got&wire.Withheld != 0:
		return withheld
	}
	return arrived
}

// await waits on the host for every active peer's signal on a word, having sent ours, and masks those
// that fail. It calls settle once for each. If the context ends, it may be called again.
func (g *Group) await(ctx context.Context, word int, settle func(*Session, arrival)) error {
	g.pending = append(g.pending[:0], g.live...)
	return g.awaitPending(ctx, word, settle)
}

func (g *Group) awaitPending(ctx context.Context, word int, settle func(*Session, arrival)) error {
	var start, now, moved time.Duration
	var err error
	masked := false
	for round := 0; ; round++ {
		left := g.pending[:0]
		for _, p := range g.pending {
			found := p.look(word)
			if found == awaited {
				left = append(left, p)
				continue
			}
			p.watchdog.End()
			if now > start {
				g.counters[p.Rank].waited.Add(int64(now - start))
			}
			if found == failed {
				err, masked = errors.Join(err, g.mask(p, p.cause())), true
			}
			settle(p, found)
		}
		if g.pending = left; len(left) == 0 || err != nil {
			break
		}

		progress := g.sends && g.driver.Poll()
		if now = mesh.Now(); round == 0 {
			start, moved = now, now
		}
		if now-start > dragging {
			if err = g.keepWatchdog(ctx, word, start); err != nil {
				break
			}
		}
		if progress {
			moved = now
		} else {
			mesh.Pause(now-moved, g.driver.InProcess())
		}
	}
	for _, p := range g.pending {
		p.watchdog.Pause()
	}
	if masked {
		g.refresh()
	}
	return err
}

func (g *Group) keepWatchdog(ctx context.Context, word int, start time.Duration) error {
	if g.closing.Load() {
		return ErrClosed
	}
	for _, p := range g.pending {
		if p.watchdogWord != word { // any pause was in another wait
			p.watchdog.End()
			p.watchdogWord = word
		}
		if !p.watchdog.Active() {
			p.watchdog.Begin(p.peer)
		}
		p.watchdog.Check()
		p.compareCalls(start, func() (stall, bool) { return p.hostStall(word), true })
	}
	return ctx.Err()
}

// Await waits for the signals of one half of a step on a CPU, and notes whose data cannot be used.
func (g *Group) Await(ctx context.Context, s *Step, half int) error {
	g.pending = g.pending[:0]
	for _, p := range g.live {
		if !s.Sources[p.Rank].Skipped {
			g.pending = append(g.pending, p)
		}
	}
	return g.awaitPending(ctx, half+s.Area, func(p *Session, found arrival) {
		switch found {
		case failed:
			s.Reject(p.Rank, p.cause())
		case withheld:
			s.Sources[p.Rank].Usable = false
		}
	})
}

// CheckLeases rejects the sources that may have overwritten what was just read from them,
// and reports whether there were any.
func (g *Group) CheckLeases(s *Step) (revoked bool) {
	g.fence.Add(1) // a weakly ordered CPU could otherwise read the leases before the rows
	for _, p := range g.live {
		if s.Sources[p.Rank].Usable && !p.leased() {
			s.Reject(p.Rank, revokedError(p.Rank))
			revoked = true
		}
	}
	return revoked
}

// Release is for when the caller goes off to compute with a half still open.
func (g *Group) Release() {
	if g.sends {
		g.backend.release()
	}
}
