package ptx

// A comparison returns the mask of the lanes in which it holds.
type comparison func(a, b *row) uint32

var comparisons = map[string]map[string]comparison{
	"b16": orderings[uint16](), "u16": orderings[uint16](), "s16": orderings[int16](),
	"b32": orderings[uint32](), "u32": orderings[uint32](), "s32": orderings[int32](),
	"b64": orderings[uint64](), "u64": orderings[uint64](), "s64": orderings[int64](),
	"f32": floatOrderings(func(a, b *row) uint32 { return where(func(i int) bool { return f32(a[i]) < f32(b[i]) }) },
		func(a, b *row) uint32 { return where(func(i int) bool { return f32(a[i]) <= f32(b[i]) }) }),
	"f64": floatOrderings(func(a, b *row) uint32 { return where(func(i int) bool { return f64(a[i]) < f64(b[i]) }) },
		func(a, b *row) uint32 { return where(func(i int) bool { return f64(a[i]) <= f64(b[i]) }) }),
}

func (c comparison) swapped() comparison { return func(a, b *row) uint32 { return c(b, a) } }

func (c comparison) negated() comparison { return func(a, b *row) uint32 { return ^c(a, b) } }

func orderings[T integer]() map[string]comparison {
	eq := comparison(func(a, b *row) uint32 { return where(func(i int) bool { return T(a[i]) == T(b[i]) }) })
	lt := comparison(func(a, b *row) uint32 { return where(func(i int) bool { return T(a[i]) < T(b[i]) }) })
	t := map[string]comparison{
		"eq": eq, "ne": eq.negated(), "lt": lt, "gt": lt.swapped(), "ge": lt.negated(), "le": lt.swapped().negated(),
	}
	if unsigned := ^T(0) > 0; unsigned {
		t["lo"], t["ls"], t["hi"], t["hs"] = t["lt"], t["le"], t["gt"], t["ge"]
	}
	return t
}

// floatOrderings derives every comparison from two. Those that end in u also hold when an input is NaN.
func floatOrderings(lt, le comparison) map[string]comparison {
	eq := comparison(func(a, b *row) uint32 { return le(a, b) & le(b, a) })
	ne := comparison(func(a, b *row) uint32 { return lt(a, b) | lt(b, a) })
	num := comparison(func(a, b *row) uint32 { return le(a, b) | le(b, a) })
	gt, ge := lt.swapped(), le.swapped()
	return map[string]comparison{
		"eq": eq, "ne": ne, "lt": lt, "le": le, "gt": gt, "ge": ge, "num": num, "nan": num.negated(),
		"equ": ne.negated(), "neu": eq.negated(),
		"ltu": ge.negated(), "leu": gt.negated(), "gtu": le.negated(), "geu": lt.negated(),
	}
}

var connectives = map[string]func(p, q uint32) uint32{
	"and": func(p, q uint32) uint32 { return p & q },
	"or":  func(p, q uint32) uint32 { return p | q },
	"xor": func(p, q uint32) uint32 { return p ^ q },
	"not": func(p, _ uint32) uint32 { return ^p },
	"mov": func(p, _ uint32) uint32 { return p },
}

func decodeCompare(d *decoder) {
	table, connective := comparisons[d.need(wordTypes...)], d.take("and", "or", "xor")
	if len(d.modifiers) == 0 || table[d.modifiers[0]] == nil {
		d.unknown()
		return
	}
	compare, join := table[d.take(d.modifiers[0])], connectives["mov"]
	d.in.dst[0] = d.outputPredicate()
	d.in.dst[1] = d.secondOutput()
	d.inputs(2)
	if connective != "" {
		join, d.in.src[2] = connectives[connective], d.predicate()
	}
	d.run(flowExec, func(w *warp, in *instr, mask uint32) {
		holds, other := compare(w.row(&in.src[0]), w.row(&in.src[1])), w.predicate(&in.src[2])
		w.setPredicate(&in.dst[0], join(holds, other), mask)
		w.setPredicate(&in.dst[1], join(^holds, other), mask)
	})
}

// decodeLogic reads and, or, xor, not and mov on predicates.
func decodeLogic(d *decoder) {
	d.need("pred")
	join := connectives[d.mnemonic]
	d.in.dst[0], d.in.src[0] = d.outputPredicate(), d.predicate()
	if d.mnemonic != "not" && d.mnemonic != "mov" {
		d.in.src[1] = d.predicate()
	}
	d.run(flowExec, func(w *warp, in *instr, mask uint32) {
		w.setPredicate(&in.dst[0], join(w.predicate(&in.src[0]), w.predicate(&in.src[1])), mask)
	})
}

func decodeSelect(d *decoder) {
	d.need(wordTypes...)
	d.in.dst[0] = d.output()
	d.inputs(2)
	d.in.src[2] = d.predicate()
	d.run(flowExec, func(w *warp, in *instr, mask uint32) {
		a, b, p := w.row(&in.src[0]), w.row(&in.src[1]), uint64(w.predicate(&in.src[2]))
		w.scratch.set(func(i int) uint64 { return b[i] ^ (a[i]^b[i])&-(p>>i&1) })
		w.commit(&in.dst[0], mask)
	})
}
