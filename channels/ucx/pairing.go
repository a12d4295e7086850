package ucx

import (
	"net/netip"
	"slices"
	"strings"
)

// railFacts is what a peer needs in order to tell which of its rails lead to one of ours.
type railFacts struct {
	Ports, Interfaces attachment
}

// attachment is a rail's devices of one kind, and their addresses, each with the length of its subnet.
type attachment struct {
	Names   []string       `json:",omitempty"`
	Subnets []netip.Prefix `json:",omitempty"`
}

// describeRail looks up the devices of a context's transports.
func describeRail(n network, transports []string) (facts railFacts) {
	for _, d := range n.devices {
		kind := &facts.Interfaces
		if d.rdma {
			kind = &facts.Ports
		}
		if d.name != loopback && d.isAmong(transports) {
			kind.Names, kind.Subnets = append(kind.Names, d.name), append(kind.Subnets, d.subnets...)
		}
	}
	if len(facts.Interfaces.Names) == 0 && slices.Contains(transports, "tcp/"+loopback) {
		facts.Interfaces.Names = []string{loopback}
	}
	return facts
}

// toward returns the devices that UCX will use between two rails: RDMA ports if both have them.
func (f railFacts) toward(other railFacts) attachment {
	if len(f.Ports.Names) > 0 && len(other.Ports.Names) > 0 {
		return f.Ports
	}
	return f.Interfaces
}

// sharesSubnet reports whether two rails are on one subnet. An address that two hosts both have, as a container
// bridge's is, shows that they are not.
func (f railFacts) sharesSubnet(other railFacts, oneHost bool) bool {
	for _, a := range f.toward(other).Subnets {
		for _, b := range other.toward(f).Subnets {
			if a.Contains(b.Addr()) && b.Contains(a.Addr()) && (oneHost || a.Addr() != b.Addr()) {
				return true
			}
		}
	}
	return false
}

// railPair is the rails at the two ends of a channel.
type railPair struct{ ours, theirs int }

// pairRails returns the pairs that the channels between two ranks take in turn. Both ranks get the same list.
//
// Rails that share a subnet are paired, and the others are left out. If none do, the network is routed or has no IP
// addresses, and they are paired in their order. A rank's peers start at different pairs, so that all are used even
// with one channel.
func pairRails(ours, theirs *workerAddress) []railPair {
	low, high := ours, theirs
	if ours.Rank > theirs.Rank {
		low, high = theirs, ours
	}
	oneHost := low.Host.loopbackPrefix() == high.Host.loopbackPrefix()
	pairs := match(len(low.Rails), len(high.Rails), func(i, j int) bool { return low.Rails[i].sharesSubnet(high.Rails[j].railFacts, oneHost) })
	if len(pairs) == 0 {
		pairs = match(len(low.Rails), len(high.Rails), func(int, int) bool { return true })
	}
	if low != ours {
		for i, p := range pairs {
			pairs[i] = railPair{p.theirs, p.ours}
		}
	}
	first := max(high.Rank-low.Rank-1, 0) % len(pairs)
	return slices.Concat(pairs[first:], pairs[:first])
}

// match gives each rail of either rank that is not yet in a pair the least used of those that fit it, if one does.
func match(ours, theirs int, fit func(ours, theirs int) bool) (pairs []railPair) {
	ourUses, theirUses := make([]int, ours), make([]int, theirs)
	add := func(i, j int) {
		if i >= 0 && j >= 0 {
			pairs = append(pairs, railPair{i, j})
			ourUses[i]++
			theirUses[j]++
		}
	}
	for i := range ours {
		add(i, leastUsed(theirUses, func(j int) bool { return fit(i, j) }))
	}
	for j := range theirs {
		if theirUses[j] == 0 {
			add(leastUsed(ourUses, func(i int) bool { return fit(i, j) }), j)
		}
	}
	return pairs
}

// leastUsed returns -1 if nothing fits.
func leastUsed(uses []int, fits func(int) bool) int {
	best := -1
	for i, n := range uses {
		if fits(i) && (best < 0 || n < uses[best]) {
			best = i
		}
	}
	return best
}

// describePairs names the devices at both ends of each pair, or returns nothing if neither rank spreads.
func describePairs(pairs []railPair, ours, theirs *workerAddress) string {
	if len(ours.Rails) == 1 && len(theirs.Rails) == 1 {
		return ""
	}
	name := func(from, to railFacts) string {
		if names := from.toward(to).Names; len(names) > 0 {
			return strings.Join(names, " or ")
		}
		return "no network device"
	}
	var each []string
	for _, p := range pairs {
		a, b := ours.Rails[p.ours].railFacts, theirs.Rails[p.theirs].railFacts
		each = append(each, "from "+name(a, b)+" to its "+name(b, a))
	}
	return "the channels go " + strings.Join(each, ", and ")
}
