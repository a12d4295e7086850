package ep

import "time"

// Stats holds one rank's counters. They are always on, and only grow, except where noted.
type Stats struct {
	// Steps is how many the group has started.
	Steps uint64
	// ExpertRows has, for every expert, the rows that it has received on this rank.
	// [Placement.ExpertRows] has the share of each placement, and so of each layer.
	ExpertRows []uint64
	// RegisteredBytes is the memory that is now registered with the transport.
	RegisteredBytes int
	// Peers has the ranks that are or have been active, in order.
	Peers []PeerStats
}

// PeerStats holds the counters for one peer.
type PeerStats struct {
	Rank   int
	Active bool
	// Way is how rows get to it: "shm", "tcp", "rma" or "inproc" from a host window. From a device window it
	// is "device" if it reads that in place, and else one of the former with "-direct" added if a self-test has shown
	// that UCX sends from device memory, or "-staged" if the rows pass through host memory.
	Way string
	// Reason says why that is the way, with the remedy if a faster one failed. It is for people to read, and calls
	// the peer "it".
	Reason string
	// Waited is the time that this rank has spent waiting for it. A slow rank has the most on all others.
	Waited time.Duration
	// Failures is how often it has been masked for failing.
	Failures uint64
	// ChannelBytes is the payload that each channel has sent it, for all users of the mesh.
	// It starts again with each new connection.
	ChannelBytes []uint64
}

// Stats returns the counters. It does not wait for steps, on a GPU either.
func (g *Group) Stats() (Stats, error) {
	g.life.RLock()
	defer g.life.RUnlock()
	if !g.open {
		return Stats{}, errClosed
	}
	rows := make([]uint64, g.config.Experts)
	for _, p := range g.placements {
		more, err := g.inner.Engine.ExpertRows(p.inner.Rows)
		if err != nil {
			return Stats{}, wrap(err)
		}
		for expert := range rows {
			rows[expert] += more[expert]
		}
	}
	counters, err := g.inner.Stats()
	if err != nil {
		return Stats{}, wrap(err)
	}
	stats := Stats{Steps: counters.Steps, ExpertRows: rows, RegisteredBytes: counters.RegisteredBytes}
	for _, p := range counters.Peers {
		stats.Peers = append(stats.Peers, PeerStats{
			Rank: p.Rank, Active: p.Active, Way: p.Way, Reason: p.Reason,
			Waited: p.Waited, Failures: p.Failures, ChannelBytes: p.ChannelBytes,
		})
	}
	return stats, nil
}
