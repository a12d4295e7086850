package ptx

import "sync/atomic"

func decodeBranch(d *decoder) {
	d.take("uni")
	d.in.flow = flowBranch
	d.jumps = append(d.jumps, jump{int(d.in.pc), d.next(), d.scope})
}

func decodeExit(d *decoder) {
	d.take("uni")
	d.in.flow = flowExit
}

func decodeTrap(d *decoder) {
	d.run(flowExec, func(w *warp, in *instr, mask uint32) { w.fault(Trap, in, firstLane(mask), "the kernel trapped") })
}

// decodeSleep ignores the duration, which PTX allows to be anything from zero up.
func decodeSleep(d *decoder) {
	d.need("u32")
	d.inputs(1)
	d.run(flowPause, func(*warp, *instr, uint32) {})
}

func decodeFence(d *decoder) {
	if d.mnemonic == "fence" {
		d.take("sc", "acq_rel", "acquire", "release")
	}
	withinBlock := d.need("cta", "gl", "gpu", "sys") == "cta"
	d.run(flowExec, func(w *warp, _ *instr, _ uint32) {
		atomic.AddUint32(&w.grid.fences, 1) // a full fence on the host
		if withinBlock {
			w.block.order()
		}
	})
}
