package topology

import "slices"

// What lies between two devices, nearest first.
const (
	underOneHostBridge = iota
	inOneNode
	unknownDistance
	acrossNodes
)

// distance returns the kind of way between two devices, and its length under one host bridge.
func distance(a, b place) (kind, hops int) {
	shared := 0
	for shared < min(len(a.route), len(b.route)) && a.route[shared] == b.route[shared] {
		shared++
	}
	known := a.numa >= 0 && b.numa >= 0
	switch {
	case known && a.numa != b.numa: // a virtual machine may hang all nodes on one bridge
		return acrossNodes, 0
	case shared > 0:
		return underOneHostBridge, len(a.route) + len(b.route) - 2*shared
	case known:
		return inOneNode, 0
	}
	return unknownDistance, 0
}

// nearestNIC returns a position in nics, or -1 if there are none. RDMA counts for more than
// distance, and among equals the NIC that has served the fewest GPUs wins.
func nearestNIC(gpu place, nics []NIC, served []int) int {
	best, bestCost := -1, []int(nil)
	for i, nic := range nics {
		kind, hops := distance(gpu, nic.place)
		cost := []int{1, kind, hops, served[i]}
		if nic.RDMA {
			cost[0] = 0
		}
		if best < 0 || slices.Compare(cost, bestCost) < 0 {
			best, bestCost = i, cost
		}
	}
	return best
}

// withinMask returns those of mask that are near, or all of mask if none is.
func withinMask(near, mask []int) []int {
	both := slices.DeleteFunc(slices.Clone(mask), func(cpu int) bool { return !slices.Contains(near, cpu) })
	if len(both) == 0 {
		return slices.Clone(mask)
	}
	return both
}
