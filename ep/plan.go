package ep

import "github.com/epmesh/epmesh/ep/internal/balance"

// PlanRequest says what [Replan] is to place, and where. It needs Ranks, and one of Current, Experts and Load.
type PlanRequest struct {
	// Current is the table in use, or nil for a fresh plan. Its ranks that are not in Ranks have left, and
	// those in Ranks that hold nothing have joined. Take a rank that has restarted without its weights out
	// of Current, even if that leaves an expert with no rank.
	Current Table
	// Experts is by default the length of Current or of Load.
	Experts int
	// Load has the tokens that each expert has had on all ranks together. Nil or all zero means an even load.
	Load []uint64
	// Ranks are those that the table may use, in any order.
	Ranks []int
	// Hosts names the host of each rank, and is indexed by rank. Nil means that all share one.
	Hosts []string

	// MinReplicas is the fewest replicas of an expert: 1 by default, and at most one on each rank.
	MinReplicas int
	// Spare is how many further replicas a fresh plan or a rebalance gives to the busiest experts,
	// as far as there is room.
	Spare int
	// MaxLocalExperts is the most experts on one rank, as in [Config]. Here 0 means no bound.
	MaxLocalExperts int
	// Rebalance lets experts move to even out the load. Without it they move only because ranks left or joined.
	Rebalance bool
}

// Replan makes a table that keeps an expert's replicas on different hosts and differs little from the
// current one. The same request gives the same table on every rank and architecture. A move is a replica
// that a rank holds in the new table and not in the current one.
//
// A fresh plan evens out the load, and gives no rank more than an even share of the replicas, rounded up.
// Within that bound, replicas are on as many different hosts as they can be.
//
// When ranks have left, only the replicas that MinReplicas calls for are placed again, on the least loaded
// ranks with room, and on a host without the expert if there is one. Spare replicas give way where room
// is short. Another expert moves only if it is over MaxLocalExperts, or if all the room is on ranks that
// hold the missing expert already. Ranks that have joined take up to an even share from the fullest ranks,
// and nothing moves between the others.
//
// A rebalance keeps the bounds of a fresh plan, and makes few moves to bring the busiest rank's load
// within 1.05 times that plan's. A table that is there already stays as it is.
//
// The error is [ErrBadInput], also when the ranks have no room for MinReplicas of every expert.
func Replan(request PlanRequest) (Table, error) {
	table, err := balance.Replan(balance.Request{
		Current: request.Current, Experts: request.Experts, Load: request.Load, Ranks: request.Ranks, Hosts: request.Hosts,
		MinReplicas: request.MinReplicas, Spare: request.Spare, MaxLocalExperts: request.MaxLocalExperts, Rebalance: request.Rebalance,
	})
	if err != nil {
		return nil, badInput(err)
	}
	return table, nil
}
