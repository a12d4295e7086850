package ptx

import (
	"math"

	"github.com/x448/float16"
)

func addConversions(t formulaTable) {
	addIntegerConversions[int8](t, "s8")
	addIntegerConversions[uint8](t, "u8")
	addIntegerConversions[int16](t, "s16")
	addIntegerConversions[uint16](t, "u16")
	addIntegerConversions[int32](t, "s32")
	addIntegerConversions[uint32](t, "u32")
	addIntegerConversions[int64](t, "s64")
	addIntegerConversions[uint64](t, "u64")
	t.add(formulaTable{
		"cvt.rn.f16":   {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return toF16(f32(a[i])) }) }},
		"cvt.rn.bf16":  {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return toBrain(f32(a[i])) }) }},
		"cvt.rn.f16x2": {2, func(d, a, b, _ *row) { d.set(func(i int) uint64 { return toF16(f32(a[i]))<<16 | toF16(f32(b[i])) }) }},
		"cvt.rn.bf16x2": {2, func(d, a, b, _ *row) {
			d.set(func(i int) uint64 { return toBrain(f32(a[i]))<<16 | toBrain(f32(b[i])) })
		}},
		"cvt.f64": {1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return math.Float64bits(float64(f32(a[i]))) }) }},
		"cvt.rn.satfinite.e4m3x2": {2, func(d, a, b, _ *row) {
			d.set(func(i int) uint64 { return toE4M3(f32(a[i]))<<8 | toE4M3(f32(b[i])) })
		}},
	}, "f32")
	t["cvt.f32.f16"] = formula{1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return bits32(fromF16(a[i])) }) }}
	t["cvt.f32.bf16"] = formula{1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return a[i] << 16 }) }}
	t["cvt.rn.f32.f64"] = formula{1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return bits32(float32(f64(a[i]))) }) }}
	t["cvt.rn.f16x2.e4m3x2"] = formula{1, func(d, a, _, _ *row) {
		d.set(func(i int) uint64 { return toF16(fromE4M3(a[i]>>8))<<16 | toF16(fromE4M3(a[i])) })
	}}
	for mode, round := range wholeRoundings {
		t["cvt."+mode+".f32.f32"] = formula{1, func(d, a, _, _ *row) {
			d.set(func(i int) uint64 { return bits32(float32(round(float64(f32(a[i]))))) })
		}}
	}
}

var wholeRoundings = map[string]func(float64) float64{
	"rni": math.RoundToEven, "rzi": math.Trunc, "rmi": math.Floor, "rpi": math.Ceil,
}

// addIntegerConversions enters the conversions to T from every type, and from T to f32.
func addIntegerConversions[T integer](t formulaTable, name string) {
	for from, compute := range map[string]computeFunc{
		"s8": resize[T, int8](), "u8": resize[T, uint8](), "s16": resize[T, int16](), "u16": resize[T, uint16](),
		"s32": resize[T, int32](), "u32": resize[T, uint32](), "s64": resize[T, int64](), "u64": resize[T, uint64](),
	} {
		t["cvt."+name+"."+from] = formula{1, compute}
	}
	t["cvt.rn.f32."+name] = formula{1, func(d, a, _, _ *row) { d.set(func(i int) uint64 { return bits32(float32(T(a[i]))) }) }}
	for mode, round := range wholeRoundings {
		t["cvt."+mode+"."+name+".f32"] = formula{1, func(d, a, _, _ *row) {
			d.set(func(i int) uint64 { return uint64(saturate[T](round(float64(f32(a[i]))))) })
		}}
	}
}

func resize[To, From integer]() computeFunc {
	return func(d, a, _, _ *row) { d.set(func(i int) uint64 { return uint64(To(From(a[i]))) }) }
}

// saturate clamps a whole number to T. NaN becomes 0, or the top bit alone in a 64-bit type.
func saturate[T integer](x float64) T {
	top := T(1) << (widthOf[T]() - 1)
	lowest := min(top, 0)
	switch {
	case x != x && widthOf[T]() == 64:
		return top
	case x != x:
		return 0
	case x <= float64(lowest):
		return lowest
	case x >= float64(^lowest):
		return ^lowest
	}
	return T(x)
}

func fromF16(bits uint64) float32 { return float16.Frombits(uint16(bits)).Float32() }

func toF16(x float32) uint64 {
	if x != x {
		return canonicalNaN >> 16
	}
	return uint64(float16.Fromfloat32(x).Bits())
}

func fromBrain(bits uint64) float32 { return f32(bits << 16) }

func toBrain(x float32) uint64 {
	if x != x {
		return canonicalNaN >> 16
	}
	bits := uint64(math.Float32bits(x))
	return (bits + 0x7fff + bits>>16&1) >> 16
}

const (
	e4m3NaN    = 0x7f
	e4m3Max    = 0x7e
	e4m3Rebias = (127 - 7) << 3 // the difference of the exponent biases, in E4M3 codes
)

func fromE4M3(bits uint64) float32 {
	sign, code := bits&0x80<<24, bits&0x7f
	switch {
	case code == e4m3NaN:
		return f32(canonicalNaN)
	case code < 8:
		return f32(sign | bits32(float32(code)*0x1p-9))
	}
	return f32(sign | (code+e4m3Rebias)<<20)
}

// toE4M3 rounds to nearest even and saturates.
func toE4M3(x float32) uint64 {
	if x != x {
		return e4m3NaN
	}
	bits := uint64(math.Float32bits(x))
	sign, magnitude := bits>>24&0x80, bits&^(1<<31)
	if f32(magnitude) < 0x1p-6 {
		// At 2^14 a float32 counts in steps of 2^-9, which are E4M3's subnormals.
		return sign | uint64(math.Float32bits(f32(magnitude)+0x1p14)&0xf)
	}
	return sign | min((magnitude+0x7ffff+magnitude>>20&1)>>20-e4m3Rebias, e4m3Max)
}
