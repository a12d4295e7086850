package ptx

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAMeterCountsEachThreadsAccessesToItsRanges(t *testing.T) {
	// Of 64 threads, 0 to 3 and 30 to 35 have their words in a range. The first range is where shared memory's
	// and the parameters' own addresses are.
	const threads, inside = 64, 10
	ranges := Ranges{{0, 8192}, {bufferStart, bufferStart + 4*8}, {bufferStart + 30*8, bufferStart + 36*8}}
	for body, want := range map[string][3]uint64{ // read, written, polls
		"ld.global.u8 %r0, [%mine];":                                       {inside, 0, 0},
		"ld.u32 %r0, [%mine];":                                             {4 * inside, 0, 0},
		"ld.global.u64 %mine, [%mine];":                                    {8 * inside, 0, 0},
		"ld.global.cg.v4.u32 {%r0, %r1, %r2, %r3}, [%buffer+16];":          {16 * threads, 0, 0},
		"ld.global.u32 %r0, [%buffer+32];":                                 {0, 0, 0},
		"ld.acquire.sys.global.u64 %d0, [%mine];":                          {8 * inside, 0, inside},
		"ld.relaxed.sys.global.u32 %r0, [%mine];":                          {4 * inside, 0, inside},
		"ld.volatile.global.u32 %r0, [%mine];":                             {4 * inside, 0, inside},
		"st.global.v2.u32 [%mine], {%t, %t};":                              {0, 8 * inside, 0},
		"st.release.sys.global.u32 [%mine], %t;":                           {0, 4 * inside, 0},
		"setp.lt.u32 %p0, %t, 3; @%p0 st.global.u16 [%mine], 1;":           {0, 2 * 3, 0},
		"atom.global.add.u32 %r0, [%mine], 1;":                             {4 * inside, 4 * inside, 0},
		"red.global.add.u64 [%mine], 1;":                                   {0, 8 * inside, 0},
		"st.shared.u32 [%at], %t; ld.volatile.shared.u32 %r0, [%at];":      {0, 0, 0},
		"cvt.u64.u32 %d0, %at; cvta.shared.u64 %d0, %d0; st.u32 [%d0], 1;": {0, 0, 0},
	} {
		k := compile(t, body)
		for seed := range uint64(3) {
			launch := launchOn(make(buffer, threads), 1, threads, seed)
			launch.Meter = &Meter{Ranges: ranges}
			require.NoError(t, k.Run(launch), body)
			assert.Equal(t, want, [3]uint64{launch.Meter.ReadBytes, launch.Meter.WrittenBytes, launch.Meter.Polls}, body)
		}
	}
}
