package cuda

import (
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/wire"
)

// areaArgs returns the kernels' arguments but for those of a call.
func (e *engine) areaArgs(i int) kernelArgs {
	window := func(offset int) u64 { return u64(e.window) + u64(offset) }
	private := func(offset int) u64 { return u64(e.private) + u64(offset) }
	area, state := &e.Area[i], &e.state.area[i]
	return kernelArgs{
		group: private(e.state.group), peers: private(e.state.peers), waited_ns: private(e.state.waited),
		status: u64(e.status.address), peer_status: u64(e.status.peersAddress),
		pieces_done: private(e.state.piecesDone), no_routes: private(e.NoRoutes),

		rank: u32(e.rank), ranks: u32(e.Ranks), experts: u32(e.Experts), max_local: u32(e.MaxLocal),
		topk: u32(e.TopK), max_tokens: u32(e.MaxTokens),
		f16: flag(e.F16), local: flag(e.Local), per_token: flag(e.PerToken), prefer_local: flag(e.PreferLocal),
		batched: flag(e.Batched), alignment: u32(e.Alignment),
		record_rows: u32(e.RecordRows()), skips_own_share: flag(e.StreamOnly), share_bytes: u64(e.ShareBytes),

		area:   u32(i),
		outbox: window(area.Outbox), returns: window(area.Returns), out: window(area.Out),
		counts: private(area.Counts), offsets: private(area.Offsets), table: private(area.Table), slot_rows: private(area.SlotRows),
		state: private(state.state), carries: private(state.carries), first_record: private(state.firstRecord),
		inboxes: private(state.inboxes), origins: private(state.origins),
		header_at: u32(area.Header), counts_at: u32(area.SentCounts), records_at: u32(area.Records),
		reply_at: u32(area.Reply), runs_at: u32(area.Runs), gradients_at: u32(area.Gradients),
	}
}

func formatOf(r wire.Row) rowFormat {
	return rowFormat{payload_bytes: u32(r.PayloadBytes), scale_bytes: u32(r.ScaleBytes), scales_at: u32(r.ScalesAt), stride: u32(r.Stride)}
}

func setFormats(a *kernelArgs, l *wire.Layout) {
	a.format, a.record_words, a.most_records = u32(l.Format), u32(l.RecordWords), u32(l.MostRecords)
	a.dispatched, a.output, a.returned = formatOf(l.Dispatched), formatOf(l.Output), formatOf(l.Returned)
	a.capacity, a.slab_rows, a.scale_order, a.scale_words = u32(l.Capacity), u32(l.SlabRows), u32(l.Scales), u32(l.ScaleWords)
	a.scale_row_stride, a.scale_column_stride, a.scale_slab_stride = u32(l.ScaleRowStride), u64(l.ScaleColumnStride), u64(l.ScaleSlabStride)
	a.count_only, a.along, a.gradients = flag(l.Variant.CountOnly), u32(l.Variant.Along), flag(l.Variant.Gradients)
}

func (e *engine) setCall(a *kernelArgs, c *device.Call) {
	at := func(m device.Memory) u64 { return u64(m.Address) }
	a.tokens, a.valid_tokens, a.id_type = u32(c.Tokens), u64(c.ValidTokens), u32(c.IDType)
	a.tag, a.variant = u64(c.Tag), u64(c.Layout.Hash)+u64(c.Chunk)
	a.placement, a.expert_rows = u64(c.Placement.Address), at(c.Placement.Rows)
	a.x, a.x_scales, a.ids, a.weights, a.late_weights = at(c.X), at(c.Scales), at(c.IDs), at(c.Weights), at(c.LateWeights)
	a.in, a.in_scales, a.sources, a.in_experts, a.in_weights = at(c.In), at(c.InScales), at(c.Origins), at(c.InExperts), at(c.InWeights)
	if c.InScales.Address%4 != 0 { // the caller's opaque bytes, which then move one by one
		a.scale_words = 0
	}
	a.outputs, a.addend, a.y, a.slots = at(c.Outputs), at(c.Addend), at(c.Y), at(c.Slots(e.Private()))
	a.abandon, a.own_in_place = flag(c.Abandon), flag(c.OwnInPlace())
	a.lost_tokens = u64(e.status.lostAddress) + 4*u64(c.FirstToken())

	routes, kept := at(c.Routes), &e.Routes
	a.routes, a.routes_sources, a.routes_runs = routes, routes+u64(kept.Sources), routes+u64(kept.Runs)
	a.routes_counts, a.routes_offsets = routes+u64(kept.Counts), routes+u64(kept.Offsets)
	a.routes_slots = routes + u64(e.RoutesBytes(c.FirstToken()))
	a.routes_id, a.chunk, a.row_capacity, a.unweighted = u32(c.RoutesID), u32(c.Chunk), u32(c.RowCapacity), flag(c.Unweighted)
	a.row_gradients, a.slot_gradients = at(c.RowGradients), at(c.SlotGradients)
}

// aligned reports whether all of the caller's rows that a kernel touches start on a multiple of 16 bytes.
func aligned(c *device.Call, kernel device.Kernel) bool {
	l := c.Layout
	bits := uintptr(l.Output.Stride)
	switch kernel {
	case device.DispatchSend, device.AlongSend:
		if l.Format == wire.Opaque {
			bits = uintptr(l.Dispatched.PayloadBytes)
		}
		bits |= c.X.Address
	case device.DispatchReceive, device.DispatchScatter, device.AlongScatter:
		bits = uintptr(l.Dispatched.PayloadBytes) | c.In.Address
	case device.CombineReceive, device.CombineReceiveFP8:
		bits |= c.Outputs.Address | c.Y.Address | c.Addend.Address
	default:
		bits |= c.Outputs.Address
	}
	return bits%16 == 0
}
