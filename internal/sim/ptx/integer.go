package ptx

import (
	"math/bits"
	"unsafe"
)

type integer interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
}

func widthOf[T integer]() uint64 { return uint64(unsafe.Sizeof(T(0))) * 8 }

func addIntegerFormulas(t formulaTable) {
	t.add(arithmetic[int16](), "s16")
	t.add(arithmetic[uint16](), "u16")
	t.add(arithmetic[int32](), "s32")
	t.add(arithmetic[uint32](), "u32")
	t.add(arithmetic[int64](), "s64")
	t.add(arithmetic[uint64](), "u64")
	t.add(bitwise[uint16](), "b16")
	t.add(bitwise[uint32](), "b32")
	t.add(bitwise[uint64](), "b64")
	t.add(formulaTable{
		"prmt":       {3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return permute(pair(a[i], b[i]), c[i]) }) }},
		"shf.l.wrap": {3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return pair(a[i], b[i]) << (c[i] & 31) >> 32 }) }},
		"shf.r.wrap": {3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return pair(a[i], b[i]) >> (c[i] & 31) }) }},
		"shf.l.clamp": {3, func(d, a, b, c *row) {
			d.set(func(i int) uint64 { return pair(a[i], b[i]) << min(uint32(c[i]), 32) >> 32 })
		}},
		"shf.r.clamp": {3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return pair(a[i], b[i]) >> min(uint32(c[i]), 32) }) }},
	}, "b32")
}

func arithmetic[T integer]() formulaTable {
	t := formulaTable{
		"add":    {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i] + b[i] }) }},
		"sub":    {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i] - b[i] }) }},
		"neg":    {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return -a[i] }) }},
		"abs":    {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return uint64(max(T(a[i]), -T(a[i]))) }) }},
		"min":    {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return uint64(min(T(a[i]), T(b[i]))) }) }},
		"max":    {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return uint64(max(T(a[i]), T(b[i]))) }) }},
		"mul.lo": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i] * b[i] }) }},
		"mad.lo": {3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return a[i]*b[i] + c[i] }) }},
		"mul.hi": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return highHalf(T(a[i]), T(b[i])) }) }},
		"mad.hi": {3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return highHalf(T(a[i]), T(b[i])) + c[i] }) }},
		"div":    {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return quotient(T(a[i]), T(b[i])) }) }},
		"rem":    {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return remainder(T(a[i]), T(b[i])) }) }},
		"shr":    {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return uint64(T(a[i]) >> uint32(b[i])) }) }},
		"bfe":    {3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return extract(T(a[i]), b[i]&0xff, c[i]&0xff) }) }},
		"bfind":  {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return topBit(T(a[i])) }) }},
	}
	t["bfind.shiftamt"] = formula{1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return shiftToTop(T(a[i])) }) }}
	if widthOf[T]() < 64 {
		t["mul.wide"] = formula{2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return uint64(T(a[i])) * uint64(T(b[i])) }) }}
		t["mad.wide"] = formula{3, func(d, a, b, c *row) { d.set(func(i int) uint64 { return uint64(T(a[i]))*uint64(T(b[i])) + c[i] }) }}
	}
	return t
}

func bitwise[T uint16 | uint32 | uint64]() formulaTable {
	spare := 64 - widthOf[T]()
	return formulaTable{
		"and":  {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i] & b[i] }) }},
		"or":   {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i] | b[i] }) }},
		"xor":  {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i] ^ b[i] }) }},
		"not":  {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return ^a[i] }) }},
		"shl":  {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i] << uint32(b[i]) }) }},
		"shr":  {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return uint64(T(a[i]) >> uint32(b[i])) }) }},
		"popc": {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return uint64(bits.OnesCount64(a[i] << spare)) }) }},
		"clz": {1, func(d, a, _, _ *row) {
			d.set(func(i int) uint64 { return uint64(bits.LeadingZeros64(uint64(T(a[i])))) - spare })
		}},
		"brev": {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return bits.Reverse64(a[i]) >> spare }) }},
	}
}

func pair(low, high uint64) uint64 { return high<<32 | uint64(uint32(low)) }

func highHalf[T integer](a, b T) uint64 {
	x, y := uint64(a), uint64(b)
	if widthOf[T]() < 64 {
		return x * y >> widthOf[T]()
	}
	high, _ := bits.Mul64(x, y)
	if a < 0 {
		high -= y
	}
	if b < 0 {
		high -= x
	}
	return high
}

// quotient and remainder give poison for a zero divisor, where PTX leaves the result open.
func quotient[T integer](a, b T) uint64 {
	if b == 0 {
		return poisonWord
	}
	return uint64(a / b)
}

func remainder[T integer](a, b T) uint64 {
	if b == 0 {
		return poisonWord
	}
	return uint64(a % b)
}

func extract[T integer](a T, position, length uint64) uint64 {
	if length == 0 {
		return 0
	}
	spare := widthOf[T]() - min(length, widthOf[T]())
	return uint64(a >> position << spare >> spare)
}

const noBit = 1<<64 - 1

// topBit returns the position of the highest bit that is not a sign bit.
func topBit[T integer](a T) uint64 {
	if a < 0 {
		a = ^a
	}
	return uint64(bits.Len64(uint64(a)) - 1)
}

func shiftToTop[T integer](a T) uint64 {
	if top := topBit(a); top != noBit {
		return widthOf[T]() - 1 - top
	}
	return noBit
}

func permute(bytes, selectors uint64) (result uint64) {
	for i := range 4 {
		selector := selectors >> (4 * i)
		b := uint8(bytes >> (selector & 7 * 8))
		if selector&8 != 0 {
			b = uint8(int8(b) >> 7)
		}
		result |= uint64(b) << (8 * i)
	}
	return result
}

func decodeInsert(d *decoder) {
	d.need("b32", "b64")
	d.in.dst[0] = d.output()
	d.inputs(4)
	d.run(flowExec, func(w *warp, in *instr, mask uint32) {
		field, base, position, length := w.row(&in.src[0]), w.row(&in.src[1]), w.row(&in.src[2]), w.row(&in.src[3])
		w.scratch.set(func(i int) uint64 {
			hole := (uint64(1)<<uint8(length[i]) - 1) << uint8(position[i])
			return base[i]&^hole | field[i]<<uint8(position[i])&hole
		})
		w.commit(&in.dst[0], mask)
	})
}

func decodeTruthTable(d *decoder) {
	d.need("b32")
	d.in.dst[0] = d.output()
	d.inputs(3)
	d.comma()
	table := d.number()
	d.in.compute = func(d, a, b, c *row) {
		d.set(func(i int) (result uint64) {
			for term := range uint64(8) {
				result |= -(table >> term & 1) & (a[i] ^ (term>>2&1 - 1)) & (b[i] ^ (term>>1&1 - 1)) & (c[i] ^ (term&1 - 1))
			}
			return result
		})
	}
}
