package ptx

import "math"

// The GPU's arithmetic gives this NaN whatever the payloads of its inputs.
const canonicalNaN = 0x7fffffff

func f32(bits uint64) float32 { return math.Float32frombits(uint32(bits)) }

func f64(bits uint64) float64 { return math.Float64frombits(bits) }

func bits32(x float32) uint64 {
	bits := uint64(math.Float32bits(x))
	if x != x {
		bits = canonicalNaN
	}
	return bits
}

func addFloatFormulas(t formulaTable) {
	// Without .rn, ptxas may fuse a multiplication and an addition, so those spellings are left out.
	t.add(formulaTable{
		"add.rn": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(f32(a[i]) + f32(b[i])) }) }},
		"sub.rn": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(f32(a[i]) - f32(b[i])) }) }},
		"mul.rn": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(f32(a[i]) * f32(b[i])) }) }},
		"div.rn": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(f32(a[i]) / f32(b[i])) }) }},
		"rcp.rn": {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return bits32(1 / f32(a[i])) }) }},
		"sqrt.rn": {1, func(d, a, _, _ *row) {
			d.set(func(i int) uint64 { return bits32(float32(math.Sqrt(float64(f32(a[i]))))) })
		}},
		"fma.rn": {3, func(d, a, b, c *row) {
			d.set(func(i int) uint64 { return bits32(fused(f32(a[i]), f32(b[i]), f32(c[i]))) })
		}},

		"abs":      {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return a[i] &^ (1 << 31) }) }},
		"neg":      {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return a[i] ^ 1<<31 }) }},
		"copysign": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return a[i]&(1<<31) | b[i]&^(1<<31) }) }},
		"min":      {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(minNumber(f32(a[i]), f32(b[i]))) }) }},
		"max":      {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(maxNumber(f32(a[i]), f32(b[i]))) }) }},
		"min.NaN":  {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(min(f32(a[i]), f32(b[i]))) }) }},
		"max.NaN":  {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return bits32(max(f32(a[i]), f32(b[i]))) }) }},
	}, "f32")
	t.add(halves(fromF16, toF16), "f16", "f16x2")
	t.add(halves(fromBrain, toBrain), "bf16", "bf16x2")
}

// halves returns the exact operations on one or two 16-bit floats.
func halves(widen func(uint64) float32, narrow func(float32) uint64) formulaTable {
	both := func(f func(a, b float32) float32) formula {
		return formula{2, func(d, a, b, _ *row) {
			d.set(func(i int) uint64 {
				return narrow(f(widen(a[i]>>16), widen(b[i]>>16)))<<16 | narrow(f(widen(a[i]), widen(b[i])))
			})
		}}
	}
	return formulaTable{
		"abs":     {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return a[i] &^ 0x80008000 }) }},
		"neg":     {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return a[i] ^ 0x80008000 }) }},
		"min":     both(minNumber),
		"max":     both(maxNumber),
		"min.NaN": both(func(a, b float32) float32 { return min(a, b) }),
		"max.NaN": both(func(a, b float32) float32 { return max(a, b) }),
	}
}

// minNumber and maxNumber prefer a number to a NaN, and order -0 below +0.
func minNumber(a, b float32) float32 { return -maxNumber(-a, -b) }

func maxNumber(a, b float32) float32 {
	if a != a {
		a = b
	}
	if b != b {
		b = a
	}
	return max(a, b)
}

// fused rounds a*b + c once. The float64 sum is rounded to odd so that narrowing it cannot round twice.
func fused(a, b, c float32) float32 {
	product, addend := float64(a)*float64(b), float64(c)
	sum := product + addend
	part := sum - product
	lost := (product - (sum - part)) + (addend - part)
	if (lost < 0 || lost > 0) && math.Float64bits(sum)&1 == 0 {
		sum = math.Nextafter(sum, math.Copysign(math.Inf(1), lost))
	}
	return float32(sum)
}
