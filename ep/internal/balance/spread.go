package balance

import "slices"

// Spread places experts without regard to load. With one replica it is the default placement:
// consecutive blocks over the ranks in ascending order, of which the first experts mod ranks
// hold one more. Further replicas go to the following ranks, wrapping round.
//
// Replicas is kept between one and the number of distinct ranks. Without experts or ranks the
// result is nil.
func Spread(experts int, ranks []int, replicas int) [][]int {
	ranks = slices.Compact(slices.Sorted(slices.Values(ranks)))
	if experts <= 0 || len(ranks) == 0 {
		return nil
	}
	replicas = min(max(replicas, 1), len(ranks))
	placement := make([][]int, 0, experts)
	for first := range ranks {
		block := experts / len(ranks)
		if first < experts%len(ranks) {
			block++
		}
		for range block {
			holders := make([]int, replicas)
			for i := range holders {
				holders[i] = ranks[(first+i)%len(ranks)]
			}
			slices.Sort(holders)
			placement = append(placement, holders)
		}
	}
	return placement
}
