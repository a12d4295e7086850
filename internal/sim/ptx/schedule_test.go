package ptx

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestLanesExchangeValues(t *testing.T) {
	for body, want := range map[string]func(i uint32) uint32{
		"shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;":               func(i uint32) uint32 { return i ^ 5 },
		"shfl.sync.idx.b32 %r0, %t, 3, 0x181f, -1;":            func(i uint32) uint32 { return i&^7 | 3 },
		"shfl.sync.up.b32 %r0, %t, 1, 0, -1;":                  func(i uint32) uint32 { return i - min(i%32, 1) },
		"shfl.sync.down.b32 %r0, %t, 1, 0x101f, -1;":           func(i uint32) uint32 { return min(i+1, i|15) },
		"redux.sync.add.u32 %r0, %t, -1;":                      func(i uint32) uint32 { return 496 + i/32*1024 },
		"mov.u32 %r0, %lanemask_lt;":                           func(i uint32) uint32 { return 1<<(i%32) - 1 },
		"and.b32 %r1, %t, 3; match.any.sync.b32 %r0, %r1, -1;": func(i uint32) uint32 { return 0x11111111 << (i % 4) },
		"and.b32 %r1, %t, 3; match.any.sync.b32 %r2, %r1, -1; redux.sync.min.u32 %r0, %t, %r2;": func(i uint32) uint32 {
			return i &^ 28
		},
		"setp.lt.u32 %p0, %t, 36; vote.sync.ballot.b32 %r0, !%p0, -1;": func(i uint32) uint32 { return i / 32 * 0xfffffff0 },
		"setp.lt.u32 %p0, %t, 36; vote.sync.all.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1;": func(i uint32) uint32 {
			return 1 - i/32
		},
		"setp.lt.u32 %p0, %t, 36; bar.red.popc.u32 %r0, 0, %p0;":                          func(uint32) uint32 { return 36 },
		"setp.eq.u32 %p0, %t, 63; bar.red.or.pred %p1, 0, %p0; selp.b32 %r0, 1, 0, %p1;":  func(uint32) uint32 { return 1 },
		"setp.ne.u32 %p0, %t, 63; bar.red.and.pred %p1, 0, %p0; selp.b32 %r0, 1, 0, %p1;": func(uint32) uint32 { return 0 },
	} {
		requireThreads(t, 64, body, want)
	}
}

func TestAShuffleFromALaneThatIsNotThereGivesPoison(t *testing.T) {
	requireThreads(t, 8, "shfl.sync.idx.b32 %r0, %t, 8, 31, -1;", func(uint32) uint32 { return 0xcdcdcdcd })
}

func TestDivergedLanesMeetAgain(t *testing.T) {
	requireThreads(t, 1024, `
	mov.u32 %r1, 0; and.b32 %r2, %t, 31;
LOOP:
	setp.eq.u32 %p0, %r2, 0; @%p0 bra DONE;
	setp.eq.u32 %p0, %r2, 7; @%p0 bra COLD;
BACK:
	add.s32 %r1, %r1, %r2; sub.s32 %r2, %r2, 1; bra LOOP;
DONE:
	shfl.sync.bfly.b32 %r0, %r1, 31, 31, -1; bra END;
COLD:
	add.s32 %r1, %r1, 1000; bra BACK;
END:`, func(i uint32) uint32 {
		n := 31 - i%32
		return n*(n+1)/2 + min(n/7, 1)*1000
	})
}

func TestExitedThreadsDoNotHoldABarrierUp(t *testing.T) {
	requireThreads(t, 100, `
	setp.ge.u32 %p0, %t, 40; @%p0 ret;
	bar.warp.sync -1;
	bar.red.popc.u32 %r0, 0, !%p0;`, func(i uint32) uint32 { return (1 - min(i/40, 1)) * 40 })
}

func TestASpinningLaneDoesNotStarveItsNeighbour(t *testing.T) {
	requireThreads(t, 2, `
	st.volatile.shared.u32 [word], 0; bar.sync 0;
	mov.u32 %r0, 1; setp.eq.u32 %p0, %t, 1; @%p0 bra SET;
SPIN:
	ld.volatile.shared.u32 %r0, [word]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN;
SET:
	st.volatile.shared.u32 [word], 1;`, func(uint32) uint32 { return 1 })
}

func TestPlantedBugsAreCaughtUnderEverySeed(t *testing.T) {
	const neighbour = "xor.b32 %r1, %at, 4;"
	for _, c := range []struct {
		name, before, fix, after string
		kind                     FaultKind
	}{
		{"read before the barrier", "st.shared.u32 [%at], %t;", "bar.sync 0;", "ld.shared.u32 %r0, [tile];", Race},
		{"overwrite before the barrier", "ld.shared.u32 %r0, [tile+252];", "bar.sync 0;", "st.shared.u32 [%at], %t;", Race},
		{"count before it is cleared", "st.shared.u32 [word], 0;", "bar.sync 0;", "red.shared.add.u32 [word], 1;", Race},
		{"no warp barrier", neighbour + "st.shared.u32 [%at], %t;", "bar.warp.sync -1;", "ld.shared.u32 %r0, [%r1];", Race},
		{"two values in one word", "mov.u32 %r0, %t;", "mov.u32 %r0, 1;", "st.shared.u32 [word], %r0;", Race},
		{"global overrun", "add.s64 %d0, %mine, 8;", "mov.u64 %d0, %mine;", "st.global.u8 [%d0], 0;", OutOfBounds},
		{"global underrun", "add.s64 %d0, %mine, -8;", "mov.u64 %d0, %mine;", "ld.u8 %r0, [%d0];", OutOfBounds},
		{"shared overrun", "mov.u32 %r1, tile;", "sub.s32 %r1, %r1, 4;", "ld.shared.u32 %r0, [%r1+4096];", OutOfBounds},
		{"parameter overrun", "mov.u64 %d0, 16;", "mov.u64 %d0, 8;", "ld.param.u64 %d1, [%d0];", OutOfBounds},
		{"misaligned vector", "", "mov.u64 %mine, %buffer;", "ld.global.nc.L1::no_allocate.v2.u64 {%d0, %d1}, [%mine];", Misaligned},
		{"lane outside its mask", "mov.u32 %r1, 0xffff;", "mov.u32 %r1, -1;", "bar.warp.sync %r1;", BadSync},
		{"barrier in one branch", "setp.lt.u32 %p0, %t, 5;", "mov.pred %p0, 0;", "@%p0 bar.sync 0; bar.sync 0;", BadSync},
		{"vote in one branch", "setp.lt.u32 %p0, %t, 5;", "mov.pred %p0, 1;", "@%p0 vote.sync.any.pred %p1, %p0, -1; bar.sync 0;", Deadlock},
		{"endless loop", "", "ret;", "LOOP: bra LOOP;", StepLimit},
		{"trap", "", "ret;", "trap;", Trap},
	} {
		t.Run(c.name, func(t *testing.T) {
			right, wrong := compile(t, c.before+c.fix+c.after), compile(t, c.before+c.after)
			for seed := range uint64(8) {
				launch := launchOn(make(buffer, 64), 1, 64, seed)
				launch.StepLimit = 10000
				require.NoError(t, right.Run(launch))
				var fault *Fault
				require.ErrorAs(t, wrong.Run(launch), &fault)
				require.Equal(t, c.kind, fault.Kind, "%v", fault)
				require.Equal(t, 11, fault.Line)
			}
		})
	}
}

func TestTheSeedChoosesHowWarpsAndBlocksInterleave(t *testing.T) {
	// Word 0 counts arrivals; the words after it list who arrived, in order.
	k := compile(t, `
	and.b32 %r0, %t, 31; setp.ne.u32 %p0, %r0, 0; @%p0 ret;
	mov.u32 %r1, %ctaid.x; mad.lo.s32 %r1, %r1, 1000, %t;
	atom.global.add.u32 %r0, [%buffer], 1;
	mad.wide.u32 %d0, %r0, 8, %buffer; st.global.u32 [%d0+8], %r1;`)
	order := func(seed uint64) string {
		b := make(buffer, 13)
		require.NoError(t, k.Run(launchOn(b, 3, 128, seed)))
		require.EqualValues(t, 12, b[0])
		return fmt.Sprint(b)
	}
	seen := map[string]bool{}
	for seed := range uint64(10) {
		require.Equal(t, order(seed), order(seed))
		seen[order(seed)] = true
	}
	require.Len(t, seen, 10)
}

func TestOnlyResidentBlocksRun(t *testing.T) {
	k := compile(t, `
	setp.ne.u32 %p0, %t, 0; @%p0 ret;
	red.release.gpu.global.add.u32 [%buffer], 1;
SPIN:
	ld.acquire.gpu.global.u32 %r0, [%buffer]; setp.lt.u32 %p0, %r0, 3; @%p0 bra SPIN;`)
	launch := launchOn(make(buffer, 1), 3, 1024, 0)
	launch.Multiprocessors, launch.StepLimit = 3, 100000
	require.NoError(t, k.Run(launch))
	launch.Memory, launch.Multiprocessors = make(buffer, 1), 2
	require.ErrorContains(t, k.Run(launch), string(StepLimit))
}

// Thread 0 polls word 0, and counts its tries in word 1 at the end, while the block follows it through barriers.
const poll = `
	mov.u32 %r1, 0; mov.pred %p0, 0; setp.eq.u32 %p1, %t, 0;
POLL:
	@%p1 ld.acquire.sys.global.u64 %d0, [%buffer];
	@%p1 setp.ne.u64 %p0, %d0, 0;
	@%p1 nanosleep.u32 100;
	add.s32 %r1, %r1, 1;
	bar.red.or.pred %p2, 0, %p0;
	@!%p2 bra POLL;
	@%p1 st.global.u32 [%buffer+8], %r1;`

func TestAPollingKernelSleepsUntilTheHostSignals(t *testing.T) {
	b := make(buffer, 2)
	launch := launchOn(b, 1, 128, 0)
	launch.StepLimit = 200
	start := time.Now()
	time.AfterFunc(100*time.Millisecond, func() { atomic.StoreUint64(&b[0], 1) })
	require.NoError(t, compile(t, poll).Run(launch))
	require.Less(t, b[1], uint64(100+time.Since(start)/(100*time.Microsecond)), "it polled without sleeping")
}

func TestAWaitingKernelCanBeStopped(t *testing.T) {
	launch := launchOn(make(buffer, 2), 1, 32, 0)
	launch.Stop = new(atomic.Bool)
	time.AfterFunc(time.Millisecond, func() { launch.Stop.Store(true) })
	require.ErrorIs(t, compile(t, poll).Run(launch), ErrStopped)
}

func TestTheGlobalTimerCountsRealNanoseconds(t *testing.T) {
	k := compile(t, `
	mov.u64 %d0, %globaltimer;
WAIT:
	mov.u64 %d1, %globaltimer; sub.s64 %d1, %d1, %d0; setp.lt.u64 %p0, %d1, 20000000; @%p0 bra WAIT;`)
	start := time.Now()
	require.NoError(t, k.Run(launchOn(make(buffer, 1), 1, 1, 0)))
	require.GreaterOrEqual(t, time.Since(start), 20*time.Millisecond)
}

// BenchmarkWarpInstruction loads, scales, converts and stores, as the kernels' inner loops do.
func BenchmarkWarpInstruction(b *testing.B) {
	const trips, instructions, threads = 100, 14, 256
	k := compile(b, `
	mov.u32 %r7, 0; mad.wide.u32 %d0, %t, 16, %buffer;
LOOP:
	ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%d0];
	shl.b32 %r4, %r0, 16; and.b32 %r5, %r0, 0xffff0000;
	mul.rn.f32 %r4, %r4, 0f3F000000; mul.rn.f32 %r5, %r5, 0f3F000000;
	add.rn.f32 %r4, %r4, %r1; add.rn.f32 %r5, %r5, %r2;
	max.u32 %r3, %r3, %r4; mul.wide.u32 %d1, %r3, 3;
	cvt.rn.bf16x2.f32 %r0, %r5, %r4;
	st.global.v4.u32 [%d0], {%r0, %r1, %r2, %r3};
	add.s32 %r7, %r7, 1; setp.lt.u32 %p0, %r7, 100; @%p0 bra LOOP;`)
	launch := launchOn(make(buffer, 2*threads), 1, threads, 0)
	for b.Loop() {
		require.NoError(b, k.Run(launch))
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*trips*instructions*threads/warpSize), "ns/instruction")
}
