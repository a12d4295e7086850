package ptx

import (
	"slices"
	"strings"
	"sync"
)

// decoders holds, by mnemonic, every instruction that the formulas do not cover.
var decoders = map[string]func(*decoder){
	"activemask":     decodeActiveMask,
	"and":            decodeLogic,
	"atom":           decodeAtomic,
	"bar":            decodeBarrier,
	"barrier":        decodeBarrier,
	"bfi":            decodeInsert,
	"bra":            decodeBranch,
	"cvta":           decodeAddressConversion,
	"exit":           decodeExit,
	"fence":          decodeFence,
	"griddepcontrol": decodeGridDependency,
	"ld":             decodeLoad,
	"lop3":           decodeTruthTable,
	"match":          decodeMatch,
	"membar":         decodeFence,
	"mov":            decodeMove,
	"nanosleep":      decodeSleep,
	"not":            decodeLogic,
	"or":             decodeLogic,
	"red":            decodeAtomic,
	"redux":          decodeReduce,
	"ret":            decodeExit,
	"selp":           decodeSelect,
	"setp":           decodeCompare,
	"shfl":           decodeShuffle,
	"st":             decodeStore,
	"trap":           decodeTrap,
	"vote":           decodeVote,
	"xor":            decodeLogic,
}

// A formula maps one to three registers to a register.
type formula struct {
	inputs  int
	compute computeFunc
}

// A formulaTable is keyed by an opcode with all its modifiers.
type formulaTable map[string]formula

// add enters each of the formulas under each of the types.
func (t formulaTable) add(formulas formulaTable, types ...string) {
	for name, f := range formulas {
		for _, typ := range types {
			t[name+"."+typ] = f
		}
	}
}

var formulas = sync.OnceValue(func() formulaTable {
	t := formulaTable{}
	addIntegerFormulas(t)
	addFloatFormulas(t)
	addConversions(t)
	return t
})

// A decoder reads one instruction. A modifier that no one takes is an error.
type decoder struct {
	*parser
	in        instr
	mnemonic  string
	modifiers []string
	operands  int
}

func (p *parser) instruction(word string) {
	d := &decoder{parser: p, in: instr{guard: always, pc: int32(len(p.kernel.code)), line: p.line}}
	for i := range d.in.src {
		d.in.src[i] = absent
	}
	if word == "@" {
		d.in.guard, d.operands = d.predicate(), 0
		word = p.next()
	}
	parts := strings.Split(word, ".")
	d.in.name, d.mnemonic, d.modifiers = word, parts[0], parts[1:]
	if f, ok := formulas()[word]; ok {
		d.modifiers = nil
		d.in.compute, d.in.dst[0] = f.compute, d.output()
		d.inputs(f.inputs)
	} else if decode, ok := decoders[d.mnemonic]; ok {
		decode(d)
	} else {
		d.unknown()
	}
	if len(d.modifiers) > 0 {
		p.failf("unknown modifier .%s in %s", d.modifiers[0], word)
	}
	p.expect(";")
	p.kernel.code = append(p.kernel.code, d.in)
}

func (d *decoder) unknown() { d.failf("unknown instruction %s", d.in.name) }

func (d *decoder) run(f flow, exec execFunc) { d.in.flow, d.in.exec = f, exec }

// take removes and returns the first modifier that is among the choices, or "".
func (d *decoder) take(choices ...string) string {
	for i, m := range d.modifiers {
		if slices.Contains(choices, m) {
			d.modifiers = slices.Delete(d.modifiers, i, i+1)
			return m
		}
	}
	return ""
}

// need is take for a modifier that must be there.
func (d *decoder) need(choices ...string) string {
	m := d.take(choices...)
	if m == "" {
		d.unknown()
		return choices[0]
	}
	return m
}

var (
	wordTypes   = []string{"b16", "u16", "s16", "b32", "u32", "s32", "f32", "b64", "u64", "s64", "f64"}
	memoryTypes = append([]string{"b8", "u8", "s8"}, wordTypes...)
)

// comma steps over the separator before every operand but the first.
func (d *decoder) comma() {
	if d.operands++; d.operands > 1 {
		d.expect(",")
	}
}

func (d *decoder) value() operand {
	if word := d.peek(); word == "-" || word != "" && isDigit(word[0]) {
		return d.constant(d.number())
	}
	name := d.next()
	if o, ok := d.register(name); ok && o.kind == isRegister {
		return o
	}
	if address, ok := d.symbol(name); ok {
		return d.constant(address)
	}
	if name == "WARP_SZ" {
		return d.constant(warpSize)
	}
	d.failf("%s: %q is not a declared register or variable", d.in.name, name)
	return absent
}

func (d *decoder) writable(kind operandKind) operand {
	name := d.next()
	if name == "_" && kind == isRegister {
		return d.fresh(64)
	}
	o, ok := d.register(name)
	if !ok || o.kind != kind {
		d.failf("%s cannot write to %q", d.in.name, name)
	}
	return o
}

func (d *decoder) input() operand {
	d.comma()
	return d.value()
}

func (d *decoder) inputs(n int) {
	for i := range n {
		d.in.src[i] = d.input()
	}
}

func (d *decoder) output() operand {
	d.comma()
	return d.writable(isRegister)
}

func (d *decoder) outputPredicate() operand {
	d.comma()
	return d.writable(isPredicate)
}

// secondOutput reads the optional "|p" after an output.
func (d *decoder) secondOutput() operand {
	if d.accept("|") {
		return d.writable(isPredicate)
	}
	return d.fresh(1)
}

func (d *decoder) predicate() operand {
	d.comma()
	negated := d.accept("!")
	o := never
	if word := d.peek(); word == "-" || word != "" && isDigit(word[0]) {
		negated = negated != (d.number() != 0)
	} else if o, _ = d.register(d.next()); o.kind != isPredicate {
		d.failf("%q is not a declared predicate", word)
	}
	if negated {
		o.flip = allLanes
	}
	return o
}

// vector reads "{a, b, ...}", or one bare element, into elements and returns how many there were.
func (d *decoder) vector(elements []operand, read func() operand) (n int) {
	d.comma()
	braces := d.accept("{")
	for more := true; more && n < len(elements); more = braces && d.accept(",") {
		elements[n] = read()
		n++
	}
	if braces {
		d.expect("}")
	}
	return n
}

func (d *decoder) outputVector() int {
	return d.vector(d.in.dst[:], func() operand { return d.writable(isRegister) })
}
