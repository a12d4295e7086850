package ptx

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestInstructionsGiveWhatThePTXManualSays(t *testing.T) {
	for _, c := range []struct {
		body string
		want uint32
	}{
		{"add.s32 %r1, -1, 3; shr.u32 %r0, %r1, 1;", 1},
		{"sub.s32 %r1, 1, 9; shr.s32 %r0, %r1, 1;", 0xfffffffc},
		{"shr.s32 %r0, -8, 40;", 0xffffffff},
		{"shl.b32 %r0, 1, 32;", 0},
		{"mul.hi.u32 %r0, 0xffffffff, 0xffffffff;", 0xfffffffe},
		{"mul.hi.s32 %r0, -2, 3;", 0xffffffff},
		{"mul.hi.s64 %d0, -1, -1; cvt.u32.u64 %r0, %d0;", 0},
		{"mul.hi.u64 %d0, -1, 5; cvt.u32.u64 %r0, %d0;", 4},
		{"mul.wide.s32 %d0, -2, 3; mov.b64 {_, %r0}, %d0;", 0xffffffff},
		{"mul.wide.u32 %d0, -2, 3; mov.b64 {_, %r0}, %d0;", 2},
		{"mul.wide.u16 %r0, -1, 2;", 0x1fffe},
		{"div.s32 %r0, -7, 2;", 0xfffffffd},
		{"div.u32 %r0, -7, 2;", 0x7ffffffc},
		{"rem.s32 %r0, -7, 2;", 0xffffffff},
		{"div.u32 %r0, 1, 0;", 0xcdcdcdcd},
		{"min.s32 %r0, -1, 1;", 0xffffffff},
		{"min.u32 %r0, -1, 1;", 1},
		{"abs.s32 %r0, -5;", 5},
		{"bfe.u32 %r0, 0xabcd1234, 12, 8;", 0xd1},
		{"bfe.s32 %r0, 0xabcd1234, 12, 8;", 0xffffffd1},
		{"bfe.s32 %r0, 0xabcd1234, 28, 8;", 0xfffffffa},
		{"bfi.b32 %r0, 0xff5, 0xaaaaaaaa, 4, 8;", 0xaaaaaf5a},
		{"bfi.b64 %d0, 7, -1, 32, 32; mov.b64 {_, %r0}, %d0;", 7},
		{"prmt.b32 %r0, 0x83221100, 0x77665544, 0xb740;", 0xff774400},
		{"popc.b32 %r0, -1;", 32},
		{"clz.b32 %r0, 0x10000;", 15},
		{"clz.b64 %r0, 0;", 64},
		{"brev.b32 %r0, 3;", 0xc0000000},
		{"bfind.u32 %r0, 0;", 0xffffffff},
		{"bfind.shiftamt.u32 %r0, 0x10;", 27},
		{"shf.l.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 40;", 0xbcdef012},
		{"shf.r.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 8;", 0xf0123456},
		{"shf.r.clamp.b32 %r0, 1, 2, 40;", 2},
		{"lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a},
		{"cvt.s32.s8 %r0, 0x180;", 0xffffff80},
		{"cvt.u32.u16 %r0, -1;", 0xffff},
		{"mov.b32 %r0, {0x1234, 0xabcd};", 0xabcd1234},
		{"mov.b64 %d0, {1, 2, 3, 4}; mov.b64 {_, %r0}, %d0;", 0x40003},
		{"{ .reg .b16 lo, hi; mov.b32 {lo, hi}, 0x12345678; mov.b32 %r0, {hi, lo}; }", 0x56781234},

		{"add.rn.f32 %r0, 0f3F800000, 0f33800000;", 0x3f800000},
		{"mul.rn.f32 %r0, 0f00800000, 0f3F000000;", 0x00400000},
		{"mul.rn.f32 %r0, 0f7F800000, 0f00000000;", 0x7fffffff},
		{"div.rn.f32 %r0, 0f3F800000, 0f40400000;", 0x3eaaaaab},
		{"rcp.rn.f32 %r0, 0f40800000;", 0x3e800000},
		{"fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0f0D800000;", 0x3f801001}, // a tie that 2^-100 breaks
		{"max.f32 %r0, 0f7FC00000, 0fBF800000;", 0xbf800000},
		{"max.NaN.f32 %r0, 0f7FC00000, 0fBF800000;", 0x7fffffff},
		{"min.f32 %r0, 0f00000000, 0f80000000;", 0x80000000},
		{"max.bf16x2 %r0, 0x3f80c000, 0x4000bf80;", 0x4000bf80},
		{"cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3f803f82},
		{"cvt.rn.bf16x2.f32 %r0, 0f7F7FFFFF, 0fFF800001;", 0x7f807fff},
		{"cvt.rn.f16x2.f32 %r0, 0f477FF000, 0f33800000;", 0x7c000001},
		{"cvt.f32.f16 %r0, 0xbc00;", 0xbf800000},
		{"cvt.rn.satfinite.e4m3x2.f32 %h0, 0fFF800000, 0f7FC00000; cvt.u32.u16 %r0, %h0;", 0xfe7f},
		{"cvt.rn.f16x2.e4m3x2 %r0, 0x7e81;", 0x5f009800},
		{"cvt.rzi.s32.f32 %r0, 0fCF800000;", 0x80000000},
		{"cvt.rni.u32.f32 %r0, 0f40200000;", 2},
		{"cvt.rn.f32.s32 %r0, -3;", 0xc0400000},

		{"setp.lt.s32 %p0, -1, 0; selp.b32 %r0, 1, 0, %p0;", 1},
		{"setp.lt.u32 %p0, -1, 0; selp.b32 %r0, 1, 0, %p0;", 0},
		{"setp.eq.s16 %p0, 0x10001, 1; selp.b32 %r0, 1, 0, %p0;", 1},
		{"setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0;", 0},
		{"setp.geu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0;", 1},
		{"mov.pred %p2, -1; setp.gt.and.s32 %p0|%p1, 1, 2, %p2; xor.pred %p0, %p0, %p1; selp.b32 %r0, 1, 0, %p0;", 1},
		{"mov.pred %p0, 0; mov.u32 %r0, 1; @!%p0 mov.u32 %r0, 2; @%p0 mov.u32 %r0, 3;", 2},

		{"ld.param.s8 %r0, [args+8];", 0xffffff88},
		{"mov.b64 %d0, args; cvta.param.u64 %d0, %d0; ld.u32 %r0, [%d0+12];", 0x11223344},
		{"mov.u64 %d0, tile; cvta.shared.u64 %d0, %d0; st.v4.u32 [%d0], {1, 2, 3, 4}; ld.shared.u32 %r0, [tile+8];", 3},
		{"st.shared.u32 [word], 0; st.volatile.shared.u8 [word+2], 0x80; ld.volatile.shared.s16 %r0, [word+2];", 0x80},
		{"st.shared.u32 [word], 5; atom.shared.inc.u32 _, [word], 5; ld.shared.u32 %r0, [word];", 0},
		{"st.shared.u32 [word], 5; atom.shared.cas.b32 _, [word], 4, 9; atom.shared.cas.b32 %r0, [word], 5, 9;", 5},
		{"st.shared.u32 [word], 5; red.shared.min.s32 [word], -1; atom.shared.exch.b32 %r0, [word], 0;", 0xffffffff},

		{"ld.shared.u32 %r0, [word];", 0xcdcdcdcd},
		{"mov.u32 %r0, %r7;", 0xcdcdcdcd},
	} {
		b := make(buffer, 1)
		require.NoError(t, compile(t, c.body+"st.global.u32 [%mine], %r0;").Run(launchOn(b, 1, 1, 0)), c.body)
		assert.Equal(t, uint64(c.want), b[0], c.body)
	}
}

func TestE4M3ConversionPicksTheNearestEvenCode(t *testing.T) {
	value := func(code int) float64 {
		if code < 8 {
			return math.Ldexp(float64(code), -9)
		}
		return math.Ldexp(float64(8+code%8), code/8-10)
	}
	var inputs, want []uint64
	for high := range uint64(0x7f80) {
		for _, low := range []uint64{0, 1, 0xffff} {
			x, best := min(float64(f32(high<<16|low)), 448), 0
			for code := 1; code <= e4m3Max; code++ {
				if gain := math.Abs(x-value(best)) - math.Abs(x-value(code)); gain > 0 || gain == 0 && code%2 == 0 {
					best = code
				}
			}
			inputs, want = append(inputs, high<<16|low), append(want, uint64(best|0x80)<<8|uint64(best))
		}
	}
	got := mapAll(t, "neg.f32 %r3, %r1; cvt.rn.satfinite.e4m3x2.f32 %h0, %r3, %r1; cvt.u32.u16 %r0, %h0;", inputs)
	for i := range got {
		if got[i] != want[i] {
			require.Equal(t, want[i], got[i], "input %#x", inputs[i])
		}
	}
}
