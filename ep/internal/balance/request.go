package balance

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/epmesh/epmesh/internal/wire"
)

// Request has the fields of ep.PlanRequest, which documents them.
type Request struct {
	Current         [][]int
	Experts         int
	Load            []uint64
	Ranks           []int
	Hosts           []string
	MinReplicas     int
	Spare           int
	MaxLocalExperts int
	Rebalance       bool
}

// problem is a checked request. It numbers ranks and hosts from 0 without gaps.
type problem struct {
	ranks  []int   // the caller's number for each rank, ascending
	host   []int   // by rank
	hosts  int     // how many there are
	tokens []int64 // by expert, scaled
	before [][]int // by expert: the ranks that hold it now and stay
	least  int     // the fewest replicas of an expert
	most   int     // the most experts on a rank
	slots  int     // the replicas in a fresh plan
}

func newProblem(r Request) (*problem, error) {
	r.Experts = cmp.Or(r.Experts, len(r.Current), len(r.Load))
	r.Ranks = slices.Sorted(slices.Values(r.Ranks))
	if err := cmp.Or(r.checkSizes(), r.checkRanks(), r.checkCurrent()); err != nil {
		return nil, err
	}
	ranks := len(r.Ranks)
	p := &problem{
		ranks: r.Ranks, host: make([]int, ranks), hosts: 1,
		tokens: scale(r.Load, r.Experts), before: make([][]int, r.Experts),
		least: min(max(r.MinReplicas, 1), ranks), most: min(cmp.Or(r.MaxLocalExperts, r.Experts), r.Experts),
	}
	needed := r.Experts * p.least
	if needed > ranks*p.most {
		return nil, fmt.Errorf("there is no room for %d replicas of %d experts on %d ranks: MaxLocalExperts is %d but must be %d, unless there are more ranks or fewer replicas",
			needed, r.Experts, ranks, p.most, ceilDiv(needed, ranks))
	}
	p.slots = needed + min(r.Spare, ranks*p.most-needed)

	if len(r.Hosts) > 0 {
		numbers := map[string]int{}
		for i, rank := range r.Ranks {
			if _, known := numbers[r.Hosts[rank]]; !known {
				numbers[r.Hosts[rank]] = len(numbers)
			}
			p.host[i] = numbers[r.Hosts[rank]]
		}
		p.hosts = len(numbers)
	}
	for expert, holders := range r.Current {
		for _, rank := range holders {
			if i, stays := slices.BinarySearch(r.Ranks, rank); stays {
				p.before[expert] = append(p.before[expert], i)
			}
		}
		slices.Sort(p.before[expert])
	}
	return p, nil
}

func (r Request) checkSizes() error {
	switch {
	case r.Experts == 0:
		return errors.New("there are no experts: give Experts, Load or Current")
	case r.Experts < 0 || r.Experts > wire.MaxExperts:
		return fmt.Errorf("there are %d experts but there must be 1 to %d", r.Experts, wire.MaxExperts)
	case len(r.Current) != 0 && len(r.Current) != r.Experts:
		return fmt.Errorf("the table in Current lists %d experts but Experts is %d", len(r.Current), r.Experts)
	case len(r.Load) != 0 && len(r.Load) != r.Experts:
		return fmt.Errorf("there are %d counts in Load but %d experts: give one for each, or none", len(r.Load), r.Experts)
	case r.MinReplicas < 0:
		return fmt.Errorf("MinReplicas is %d but must be 0 or more", r.MinReplicas)
	case r.Spare < 0:
		return fmt.Errorf("the number of Spare replicas is %d but must be 0 or more", r.Spare)
	case r.MaxLocalExperts < 0:
		return fmt.Errorf("MaxLocalExperts is %d but must be 0 or more", r.MaxLocalExperts)
	}
	return nil
}

// checkRanks expects them sorted.
func (r Request) checkRanks() error {
	if len(r.Ranks) == 0 {
		return errors.New("there are no Ranks to place experts on")
	}
	for i, rank := range r.Ranks {
		switch {
		case rank < 0 || rank >= wire.MaxRanks:
			return fmt.Errorf("rank %d is outside 0..%d", rank, wire.MaxRanks-1)
		case i > 0 && rank == r.Ranks[i-1]:
			return fmt.Errorf("rank %d is listed twice", rank)
		case len(r.Hosts) > 0 && hostOf(r.Hosts, rank) == "":
			return fmt.Errorf("rank %d has no host: name it in Hosts[%d], or give no Hosts", rank, rank)
		}
	}
	return nil
}

func (r Request) checkCurrent() error {
	var last [wire.MaxRanks]int // by rank: one more than the last expert seen on it
	for expert, holders := range r.Current {
		for _, rank := range holders {
			switch {
			case rank < 0 || rank >= wire.MaxRanks:
				return fmt.Errorf("the table in Current puts expert %d on rank %d, outside 0..%d", expert, rank, wire.MaxRanks-1)
			case last[rank] == expert+1:
				return fmt.Errorf("the table in Current puts expert %d on rank %d twice", expert, rank)
			}
			last[rank] = expert + 1
		}
	}
	return nil
}

// hostOf is empty for a rank that hosts does not name.
func hostOf(hosts []string, rank int) string {
	if rank >= len(hosts) {
		return ""
	}
	return hosts[rank]
}

// scale brings the largest count to a fixed number of bits, enough to divide among replicas
// and too few for a sum to overflow. Without any load, all experts get the same.
func scale(load []uint64, experts int) []int64 {
	const precision = 44
	if len(load) == 0 || slices.Max(load) == 0 {
		return slices.Repeat([]int64{1 << (precision - 1)}, experts)
	}
	tokens, unused := make([]int64, experts), bits.LeadingZeros64(slices.Max(load))
	for expert, count := range load {
		tokens[expert] = int64(count << unused >> (64 - precision))
	}
	return tokens
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
