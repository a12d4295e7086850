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

// decodeGridDependency has nothing to do, since a launch starts only when the one before it has ended.
func decodeGridDependency(d *decoder) {
	d.need("wait", "launch_dependents")
	d.run(flowExec, func(*warp, *instr, uint32) {})
}

// WaitsFirst reports whether every thread runs griddepcontrol.wait before it touches any memory but its parameters.
func (k *Kernel) WaitsFirst() bool {
	for i := range k.code {
		switch in := &k.code[i]; {
		case in.name == "griddepcontrol.wait":
			return in.guard == always
		case in.flow == flowBranch || in.flow == flowExit || in.access.size > 0 && in.access.space != paramSpace:
			return false
		}
	}
	return false
}
