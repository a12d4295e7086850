// Package balance decides which ranks hold which experts.
//
// A placement lists, for each expert, the ranks that hold a replica of it, in ascending order.
// An expert's tokens are taken to be spread evenly over its replicas. The same arguments give
// the same placement on every machine, so ranks can each work it out for themselves.
package balance

import (
	"cmp"
	"container/heap"
	"errors"
	"fmt"
	"slices"
)

// Plan places the experts so that the busiest rank gets few tokens. Counts has the tokens of
// each expert, and spare is the number of replicas to add over the whole group.
//
// Every expert gets at least one rank, and no rank holds an expert twice, so spare replicas
// beyond one of every expert on every rank go unused. The numbers of replicas that ranks hold
// differ by one at most. The order of ranks does not matter.
func Plan(counts []int64, ranks []int, spare int) ([][]int, error) {
	ranks = slices.Sorted(slices.Values(ranks))
	if err := check(counts, ranks, spare); err != nil {
		return nil, err
	}
	packed := deal(replicate(counts, len(ranks), spare), len(ranks))
	packed.improve()

	placement := make([][]int, len(counts))
	for i, experts := range packed.held {
		for _, expert := range experts {
			placement[expert] = append(placement[expert], ranks[i])
		}
	}
	return placement, nil
}

func check(counts []int64, sortedRanks []int, spare int) error {
	switch {
	case len(counts) == 0:
		return errors.New("there are no counts: give one for each expert")
	case len(sortedRanks) == 0:
		return errors.New("there are no ranks to place experts on")
	case sortedRanks[0] < 0:
		return fmt.Errorf("rank %d is negative", sortedRanks[0])
	case spare < 0:
		return fmt.Errorf("spare is %d but must be 0 or more", spare)
	}
	for i, rank := range sortedRanks[1:] {
		if rank == sortedRanks[i] {
			return fmt.Errorf("rank %d is listed twice", rank)
		}
	}
	for expert, count := range counts {
		if count < 0 {
			return fmt.Errorf("expert %d has count %d but counts must be 0 or more", expert, count)
		}
	}
	return nil
}

// share is an expert with its number of replicas.
type share struct {
	expert, replicas int
	count            int64
}

// load is the tokens that each replica gets.
func (s share) load() float64 { return float64(s.count) / float64(s.replicas) }

func heavierFirst(a, b share) int {
	return cmp.Or(cmp.Compare(b.load(), a.load()), a.replicas-b.replicas, a.expert-b.expert)
}

// replicate gives each spare replica to the expert whose replicas are then the busiest.
func replicate(counts []int64, ranks, spare int) []share {
	shares := make([]share, len(counts))
	for expert, count := range counts {
		shares[expert] = share{expert: expert, replicas: 1, count: count}
	}
	return addSpares(shares, ranks, spare)
}

// addSpares is replicate for experts that have replicas already. It takes over their slice.
func addSpares(open shareHeap, ranks, spare int) []share {
	heap.Init(&open)
	var full []share
	for spare > 0 && len(open) > 0 {
		if open[0].replicas == ranks {
			full = append(full, heap.Pop(&open).(share))
			continue
		}
		open[0].replicas++
		spare--
		heap.Fix(&open, 0)
	}
	return append(full, open...)
}

type shareHeap []share

func (h shareHeap) Len() int           { return len(h) }
func (h shareHeap) Less(i, j int) bool { return heavierFirst(h[i], h[j]) < 0 }
func (h shareHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *shareHeap) Push(s any)        { *h = append(*h, s.(share)) }

func (h *shareHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
