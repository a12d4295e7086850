package exchange

import (
	"context"
	"slices"
	"time"

	"github.com/epmesh/epmesh/internal/mesh"
)

func (p *Session) sending() bool { return p.sender != nil && !p.released.Load() && !p.sender.Idle() }

// draining is a session that still has something to send.
type draining struct {
	*Session
	bytes    uint64 // that its channels had sent at the last look
	moved    time.Duration
	watchdog mesh.Watchdog
}

// drain waits until nothing is left to send to the sessions, or the context ends. A peer that takes nothing
// is judged as in any other wait.
func (g *Group) drain(ctx context.Context, sessions []*Session) {
	g.awaitIdle(ctx, sessions, func(d *draining) { d.watchdog.Check() })
}

// flush is drain for a call that must not wait for a timeout: it drops a peer that takes nothing for a second,
// or has not taken everything after a few.
func (g *Group) flush(sessions []*Session) {
	start := mesh.Now()
	g.awaitIdle(context.Background(), sessions, func(d *draining) {
		if now := mesh.Now(); now-d.moved > mesh.Linger || now-start > 3*mesh.Linger {
			d.peer.Drop(mesh.Explain(mesh.ErrTimeout, "rank %d does not take what is sent to it", d.Rank))
		}
	})
}

func (g *Group) awaitIdle(ctx context.Context, sessions []*Session, judge func(*draining)) {
	var left []*draining
	for _, p := range sessions {
		if p.sending() {
			left = append(left, &draining{Session: p})
		}
	}
	if len(left) == 0 {
		return
	}
	defer g.mesh.Excuse()() // a peer may be waiting for this rank behind its own rows

	var looked, moved time.Duration
	for len(left) > 0 {
		now := mesh.Now()
		if now-looked > time.Millisecond {
			for _, d := range left {
				d.noteProgress(now)
				judge(d)
			}
			looked = now
		}
		if g.driver.Poll() || moved == 0 {
			moved = now
		} else {
			mesh.Pause(now-moved, g.driver.InProcess())
		}
		left = slices.DeleteFunc(left, func(d *draining) bool {
			over := !d.sending() || d.peer.Err() != nil || ctx.Err() != nil
			if over {
				d.watchdog.End()
			}
			return over
		})
	}
}

// noteProgress starts the peer's clock again if it has taken anything.
func (d *draining) noteProgress(now time.Duration) {
	var bytes uint64
	for _, sent := range d.peer.Link.ChannelBytes() {
		bytes += sent
	}
	if bytes != d.bytes || !d.watchdog.Active() {
		d.bytes, d.moved = bytes, now
		d.watchdog.End()
		d.watchdog.Begin(d.peer)
	}
}

// releaseRetired frees the memory of every session that has ended, once the wait has let what it sends leave.
// On a GPU that waits for the device.
func (g *Group) releaseRetired(wait func([]*Session)) {
	for rank := range g.sessions {
		if p := g.sessions[rank].Load(); p != nil && !p.active.Load() && !p.released.Load() {
			g.retired = append(g.retired, p)
		}
	}
	wait(g.retired)
	g.retired = slices.DeleteFunc(g.retired, func(p *Session) bool {
		if p.sending() && p.peer.Err() == nil {
			return false
		}
		p.release()
		return true
	})
}
