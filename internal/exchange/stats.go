package exchange

import "time"

// PeerStats describes one peer that is or has been active.
type PeerStats struct {
	Rank         int
	Active       bool
	Way, Reason  string
	Waited       time.Duration
	Failures     uint64
	ChannelBytes []uint64
}

// Stats holds a group's counters.
type Stats struct {
	Steps           uint64
	RegisteredBytes int
	Peers           []PeerStats
}

// Stats may be called by any goroutine before Close.
func (g *Group) Stats() (Stats, error) {
	steps, err := g.backend.steps()
	if err != nil {
		return Stats{}, err
	}
	waited, err := g.backend.waited()
	if err != nil {
		return Stats{}, err
	}
	stats := Stats{Steps: steps, RegisteredBytes: int(max(1, g.windows.Load()))*g.Layout.WindowBytes + g.inboxes.bytes()}
	for rank := range g.sessions {
		p, c := g.sessions[rank].Load(), &g.counters[rank]
		if p == nil {
			continue
		}
		stats.Peers = append(stats.Peers, PeerStats{
			Rank: rank, Active: g.isActive(p), Way: p.way.Name, Reason: p.way.reason(),
			Waited: waited[rank] + time.Duration(c.waited.Load()), Failures: c.failures.Load(), ChannelBytes: p.peer.Link.ChannelBytes(),
		})
		if !p.released.Load() {
			stats.RegisteredBytes += p.registered
		}
	}
	return stats, nil
}
