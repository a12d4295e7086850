package main

// #include "front.h"
import "C"

import (
	"cmp"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/wire"
)

func (g *group) showRoutes(out output[C.epmesh_routes], routes ep.Routes) (err error) {
	shown := C.epmesh_routes{rows: C.int64_t(routes.Rows())}
	if shown.handle, err = addHandle(routesKind, g.handle, &routes); err != nil {
		return err
	}
	show(&shown.counts, routes.Counts())
	show(&shown.offsets, routes.Offsets())
	out.fill(&shown)
	return nil
}

func exist(routes ep.Routes) bool { return routes.Offsets().DType() != 0 }

func (a *args) routes(h handle) ep.Routes {
	if routes := optional[ep.Routes](a, h, routesKind); routes != nil {
		return *routes
	}
	return ep.Routes{}
}

//export goRoutesBytes
func goRoutesBytes(h handle, tokens C.int64_t, to *C.int64_t) C.int {
	return call(func() error {
		var a args
		g, to := a.group(h), result(&a, "bytes", to)
		if tokens < 0 || tokens > wire.MaxTokens {
			a.refuse("tokens is %d, outside 0..%d", tokens, wire.MaxTokens)
		}
		if a.err == nil {
			*to = C.int64_t(g.RoutesBytes(int(tokens)))
		}
		return a.err
	})
}

//export goRoute
func goRoute(h handle, r *C.epmesh_routing, until *C.epmesh_wait, to *C.epmesh_routes) C.int {
	return call(func() error {
		var a args
		g, r, out, ctx := a.group(h), input(&a, "routing", r), newOutput(&a, "routes", to), a.wait(until).spinning()
		defer ctx.done()
		routing := ep.Routing{
			Experts: a.tensor("experts", &r.experts), Weights: a.tensor("weights", &r.weights),
			ValidTokens: a.tensor("valid_tokens", &r.valid_tokens), Memory: a.tensor("memory", &r.memory),
			Stream: streamOf(&r.stream), Tag: uint64(r.tag), Placement: optional[ep.Placement](&a, r.placement, placementKind),
			MostTokens: int(r.most_tokens), SlabRows: int(r.slab_rows),
		}
		if r.memory.dtype == 0 {
			a.refuse("the routing has no memory: give it as many bytes as epmesh_routes_bytes says")
		}
		if a.err != nil {
			return a.err
		}
		routes, err := g.Route(ctx, routing)
		if exist(routes) {
			err = cmp.Or(g.showRoutes(out, routes), err)
		}
		return g.noting(err)
	})
}

//export goStepRoutes
func goStepRoutes(h handle, to *C.epmesh_routes) C.int {
	return call(func() error {
		var a args
		s, out := a.step(h), newOutput(&a, "routes", to)
		if a.err != nil {
			return a.err
		}
		routes := s.Routes()
		if !exist(routes) {
			return explain(ep.ErrOutOfOrder, "the step has no routes: give its batch keep, and receive its rows first")
		}
		return s.group.showRoutes(out, routes)
	})
}

//export goDispatchAlong
func goDispatchAlong(h, along handle, d *C.epmesh_delivery, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		g, routes, d, ctx := a.group(h), a.routes(along), input(&a, "delivery", d), a.wait(until).spinning()
		defer ctx.done()
		delivery := ep.Delivery{
			Tokens: a.tensor("tokens", &d.tokens), Scales: a.tensor("scales", &d.scales), Weights: a.tensor("weights", &d.weights),
			Stream: streamOf(&d.stream), Tag: uint64(d.tag), Hidden: int(d.hidden), Format: a.callFormat(&d.format),
			In: a.tensor("input", &d.input), InScales: a.tensor("input_scales", &d.input_scales),
			Sources: a.tensor("input_sources", &d.input_sources), InExperts: a.tensor("input_experts", &d.input_experts),
			InWeights: a.tensor("input_weights", &d.input_weights),
		}
		defer releaseFormat(delivery.Format)
		if a.err != nil {
			return a.err
		}
		return g.noting(g.DispatchAlong(ctx, routes, delivery))
	})
}

//export goCombineAlong
func goCombineAlong(h, along handle, r *C.epmesh_return, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		g, routes, r, ctx := a.group(h), a.routes(along), input(&a, "back", r), a.wait(until).spinning()
		defer ctx.done()
		back := ep.Return{
			Outputs: a.tensor("outputs", &r.outputs), Y: a.tensor("y", &r.y), Addend: a.tensor("addend", &r.addend),
			Weights: a.tensor("weights", &r.weights), Unweighted: a.flag("unweighted", r.unweighted),
			Stream: streamOf(&r.stream), Tag: uint64(r.tag), Hidden: int(r.hidden), Gradients: a.flag("gradients", r.gradients),
			RowGradients: a.tensor("row_gradients", &r.row_gradients), SlotGradients: a.tensor("slot_gradients", &r.slot_gradients),
		}
		if r.wire != 0 {
			back.Wire = &wires[a.choice("wire", r.wire, C.EPMESH_WIRE_FP8)]
		}
		if a.err != nil {
			return a.err
		}
		return g.noting(g.CombineAlong(ctx, routes, back))
	})
}
