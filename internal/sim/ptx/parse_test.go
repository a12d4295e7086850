package ptx

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhatCannotBeRunExactlyIsALoadError(t *testing.T) {
	for body, want := range map[string]string{
		"frob.u32 %r0, %r1;":                       "line 11: unknown instruction frob.u32",
		"div.approx.f32 %r0, %r1, %r2;":            "unknown instruction div.approx.f32",
		"add.f32 %r0, %r1, %r2;":                   "unknown instruction add.f32",
		"setp.lt.ftz.f32 %p0, %r1, %r2;":           "unknown modifier .ftz",
		"ld.const.u32 %r0, [%d0];":                 "unknown modifier .const",
		"ld.release.gpu.u32 %r0, [%d0];":           "unknown modifier .release",
		"ld.global.v4.u32 {%r0, %r1}, [%d0];":      "has 2 elements",
		"mov.u32 %r0, %smid;":                      `"%smid" is not a declared register`,
		"mov.u32 %r8, 0;":                          `cannot write to "%r8"`,
		"{ .reg .b32 inner; } mov.u32 %r0, inner;": `"inner" is not a declared register`,
		"add.s32 %r0, %r1;":                        `found ";" where "," belongs`,
		"bra NOWHERE;":                             "unknown label NOWHERE",
		".local .align 4 .b8 depot[8];":            "uses local memory",
		".shared .b8 big[49152];":                  "the most is 49152",
		"} .func callee() {":                       ".func is not supported",
	} {
		_, err := Parse(wrap(body))
		require.ErrorContains(t, err, want, body)
	}
}

func TestATextCutAnywhereIsAnErrorOrHasNoKernel(t *testing.T) {
	text := wrap(poll)
	for n := range len(text) {
		if m, err := Parse(text[:n]); err == nil {
			require.Empty(t, m.Names(), text[:n])
		}
	}
}

func TestBothTextsOfTheShippedFatbinLoad(t *testing.T) {
	fatbin, err := os.ReadFile("../../../kernels/cuda/epmesh.fatbin")
	require.NoError(t, err)
	for device, want := range map[int]int{80: 80, 89: 80, 90: 90, 120: 90} {
		text, err := Select(fatbin, device)
		require.NoError(t, err)
		m, err := Parse(text)
		require.NoError(t, err)
		require.Equal(t, want, m.Arch)
		require.NotEmpty(t, m.Names())
	}
	_, err = Select(fatbin, 75)
	require.ErrorIs(t, err, ErrNoText)
	_, err = Extract(fatbin[:len(fatbin)-1])
	require.ErrorContains(t, err, "but its header says")
	_, err = Extract(fatbin[1:])
	require.ErrorContains(t, err, "not a fatbin")
}
