package sysfs

import "slices"

// What lies between two devices, nearest first.
const (
	underOneHostBridge = iota
	inOneNode
	unknownDistance
	acrossNodes
)

// distance returns the kind of way between two devices, and its length under one host bridge.
func distance(a, b Place) (kind, hops int) {
	shared := 0
	for shared < min(len(a.route), len(b.route)) && a.route[shared] == b.route[shared] {
		shared++
	}
	known := a.NUMA >= 0 && b.NUMA >= 0
	switch {
	case known && a.NUMA != b.NUMA: // a virtual machine may hang all nodes on one bridge
		return acrossNodes, 0
	case shared > 0:
		return underOneHostBridge, len(a.route) + len(b.route) - 2*shared
	case known:
		return inOneNode, 0
	}
	return unknownDistance, 0
}

// Nearest returns the name of the NIC for each of the GPUs, which are PCI addresses, or nothing if there is no NIC.
// RDMA counts for more than distance, and distance for more than speed. Among equals the NIC that serves the fewest
// of the earlier GPUs wins, so processes that ask about all of a host's GPUs spread over its NICs without a word.
func (s Tree) Nearest(gpus []string, nics []NIC) []string {
	names, served := make([]string, len(gpus)), make([]int, len(nics))
	for g, gpu := range gpus {
		place := s.PlaceOf(gpu)
		best, bestCost := -1, []int(nil)
		for i, nic := range nics {
			kind, hops := distance(place, nic.Place)
			cost := []int{1, kind, hops, -int(nic.Gbps), served[i]}
			if nic.RDMA {
				cost[0] = 0
			}
			if best < 0 || slices.Compare(cost, bestCost) < 0 {
				best, bestCost = i, cost
			}
		}
		if best >= 0 {
			names[g] = nics[best].Name
			served[best]++
		}
	}
	return names
}
