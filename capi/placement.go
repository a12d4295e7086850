package main

// #include "front.h"
import "C"

import (
	"cmp"
	"strconv"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/wire"
)

//export goGroupPlacement
func goGroupPlacement(h handle, layer C.int64_t, to *handle) C.int {
	return call(func() error {
		var a args
		g, to := a.group(h), result(&a, "placement", to)
		if a.err != nil {
			return a.err
		}
		if layer < 0 || int(layer) >= len(g.placements) {
			return explain(ep.ErrBadInput, "layer is %d, outside 0..%d", layer, len(g.placements)-1)
		}
		*to = g.placements[layer]
		return nil
	})
}

//export goPlacementOpen
func goPlacementOpen(h handle, t *C.epmesh_table, to *handle) C.int {
	return call(func() error {
		var a args
		g, table, to := a.group(h), a.table("table", t), result(&a, "placement", to)
		if a.err != nil {
			return a.err
		}
		p, err := g.NewPlacement(table)
		if err != nil {
			return err
		}
		return publish(to, placementKind, h, p)
	})
}

//export goPlacementSet
func goPlacementSet(h handle, t *C.epmesh_table, stream uintptr) C.int {
	return call(func() error {
		var a args
		p, table := find[ep.Placement](&a, h, placementKind), a.table("table", t)
		if a.err != nil {
			return a.err
		}
		return p.Set(table, ep.Stream(stream))
	})
}

//export goPlacementDescribe
func goPlacementDescribe(h handle, to **C.epmesh_placement_info) C.int {
	return call(func() error {
		var a args
		p, to := find[ep.Placement](&a, h, placementKind), result(&a, "info", to)
		if a.err != nil {
			return a.err
		}
		rows, counting := p.ExpertRows()
		load, err := p.Load()
		if err = cmp.Or(counting, err); err != nil {
			return err
		}
		info, b := newSized[C.epmesh_placement_info]()
		info.table, info.local, info.expert_rows, info.load = b.table(p.Table()), list(b, p.Local()), list(b, rows), list(b, load)
		*to = info
		return nil
	})
}

//export goSpread
func goSpread(experts C.int64_t, l *C.epmesh_list, replicas C.int64_t, to **C.epmesh_table) C.int {
	return call(func() error {
		var a args
		ranks, to := a.list("ranks", l), result(&a, "table", to)
		if experts < 1 || experts > wire.MaxExperts {
			a.refuse("experts is %d, outside 1..%d", experts, wire.MaxExperts)
		}
		if len(ranks) < 1 || len(ranks) > wire.MaxRanks {
			a.refuse("there are %d ranks, outside 1..%d", len(ranks), wire.MaxRanks)
		}
		if a.err == nil {
			*to = newTable(ep.SpreadTable(int(experts), ranks, int(replicas)))
		}
		return a.err
	})
}

//export goPlan
func goPlan(r *C.epmesh_plan_request, to **C.epmesh_table) C.int {
	return call(func() error {
		var a args
		r, to := input(&a, "request", r), result(&a, "table", to)
		request := ep.PlanRequest{
			Ranks: a.list("ranks", &r.ranks), Current: a.table("current", &r.current), Experts: int(r.experts),
			MinReplicas: int(r.min_replicas), Spare: int(r.spare), MaxLocalExperts: int(r.max_local_experts),
			Rebalance: a.flag("rebalance", r.rebalance),
		}
		for expert, tokens := range a.list("load", &r.load) {
			if tokens < 0 {
				a.refuse("the load of expert %d is %d but must be 0 or more", expert, tokens)
			}
			request.Load = append(request.Load, uint64(tokens))
		}
		for _, host := range a.list("hosts", &r.hosts) {
			request.Hosts = append(request.Hosts, strconv.Itoa(host))
		}
		if a.err != nil {
			return a.err
		}
		table, err := ep.Replan(request)
		if err == nil {
			*to = newTable(table)
		}
		return err
	})
}
