package wire

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"slices"
)

// Placement is a table from expert to ranks, in the form that kernels read. It never changes.
type Placement struct {
	Hash     uint64
	Starts   []uint32 // where each expert's replicas start, and where the last one's end
	Replicas []Route  // of each expert in rank order
	Local    []int    // this rank's experts in order
	Held     []int    // how many experts each rank holds
	Before   []int    // how many the ranks before each hold together
}

// NewPlacement checks a table that lists the ranks of each expert, and prepares it for one rank.
func NewPlacement(table [][]int, experts, ranks, rank int) (*Placement, error) {
	if len(table) != experts {
		return nil, fmt.Errorf("placement lists %d experts but Experts is %d", len(table), experts)
	}
	p := &Placement{Starts: make([]uint32, 1, experts+1), Held: make([]int, ranks)}
	for expert, owners := range table {
		if len(owners) == 0 {
			return nil, fmt.Errorf("placement gives expert %d no rank", expert)
		}
		owners = slices.Sorted(slices.Values(owners))
		for i, owner := range owners {
			if owner < 0 || owner >= ranks {
				return nil, fmt.Errorf("placement puts expert %d on rank %d, outside 0..%d", expert, owner, ranks-1)
			}
			if i > 0 && owner == owners[i-1] {
				return nil, fmt.Errorf("placement puts expert %d on rank %d twice", expert, owner)
			}
			p.Replicas = append(p.Replicas, NewRoute(owner, p.Held[owner]))
			p.Held[owner]++
			if owner == rank {
				p.Local = append(p.Local, expert)
			}
		}
		p.Starts = append(p.Starts, uint32(len(p.Replicas)))
	}
	p.Before = make([]int, ranks)
	for r := 1; r < ranks; r++ {
		p.Before[r] = p.Before[r-1] + p.Held[r-1]
	}
	hash := fnv.New64a()
	_ = binary.Write(hash, binary.LittleEndian, p.Starts) // a hash takes every write
	_ = binary.Write(hash, binary.LittleEndian, p.Replicas)
	p.Hash = hash.Sum64()
	return p, nil
}

// Of returns an expert's replicas.
func (p *Placement) Of(expert int) []Route { return p.Replicas[p.Starts[expert]:p.Starts[expert+1]] }

// PickReplica chooses one of an expert's live replicas for a token. Steps of the golden ratio spread
// a run of tokens evenly, and stay even on every second or third token, where a remainder would not.
func PickReplica(token, rank, expert, live int) int {
	mixed := uint32(token)*0x9e3779b1 + uint32(rank)*0x85ebca6b + uint32(expert)*0xc2b2ae35
	return int(uint64(mixed) * uint64(live) >> 32)
}

// MaxReplicas is the most replicas, over all experts, that a placement may have.
func (l *Layout) MaxReplicas() int { return l.Ranks*l.MaxLocal + l.Experts }
