package layer

import (
	"cmp"
	"slices"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/reference"
	"github.com/epmesh/epmesh/internal/wire"
)

// Owners returns the rank that each slot of a source's routing goes to, or -1 for an empty one.
// Members lists the group's active ranks, over which the default placement spreads the experts. Under a table a slot
// goes to a replica on one of them, or if there is none, to the first.
func (o Options) Owners(routing Routing, source int, members []int) []int {
	owners, blocks := make([]int, len(routing.IDs)), reference.DefaultOwners(o.Experts, len(members))
	for slot, id := range routing.IDs {
		switch {
		case id < 0:
			owners[slot] = -1
		case routing.Table == nil:
			owners[slot] = members[blocks[id]]
		default:
			holders := slices.Sorted(slices.Values(routing.Table[id]))
			owners[slot] = holders[0]
			if live := slices.DeleteFunc(holders, func(rank int) bool { return !slices.Contains(members, rank) }); len(live) > 0 {
				owners[slot] = live[wire.PickReplica(slot/o.TopK, source, int(id), len(live))]
			}
		}
	}
	return owners
}

// placementOf returns the group's placement with a table, or for nil its default one. It knows a table by its address.
func (l *Layer) placementOf(table ep.Table) (placement *ep.Placement, err error) {
	if table == nil {
		return l.Group.Placement(), nil
	}
	if placement = l.placements[&table[0]]; placement == nil {
		placement, err = l.Group.NewPlacement(table)
		l.placements[&table[0]] = placement
	}
	return placement, err
}

// placeGraph gives the graph the table of routing i. A graph holds the default placement, and follows its changes.
func (l *Layer) placeGraph(i int) error {
	placement := l.feeds[i].batch.Placement
	if placement == l.graphPlacement || placement == l.Group.Placement() {
		return nil
	}
	l.graphPlacement = placement
	return l.Group.Placement().Set(placement.Table(), l.device.Stream)
}

// local returns this rank's experts in the step that is being played.
func (l *Layer) local() []int { return cmp.Or(l.playing, l.Group.Placement()).Local() }
