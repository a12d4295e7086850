package ptx

import (
	"errors"
	"fmt"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

const bufferStart = 0x10000

// A buffer is the one allocation of a test. Word i is thread i's, by convention.
type buffer []uint64

func (b buffer) Version() uint64 { return 0 }

func (b buffer) Find(address uint64) (Region, error) {
	if address-bufferStart >= uint64(8*len(b)) {
		return Region{}, errors.New("no such memory")
	}
	return Region{Start: bufferStart, Data: unsafe.Slice((*byte)(unsafe.Pointer(&b[0])), 8*len(b))}, nil
}

// wrap puts body in a kernel that gives it %buffer, %mine (the thread's word), %t (its index in the block),
// %at (its word of the shared tile) and scratch registers.
func wrap(body string) string {
	return `.version 8.0 .target sm_90 .address_size 64
.visible .entry test(.param .align 8 .b8 args[16]) {
	.reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>, %t, %at; .reg .b64 %d<8>, %buffer, %mine;
	.shared .align 16 .b8 tile[4096];
	.shared .align 4 .u32 word;
	ld.param.u64 %buffer, [args];
	mov.u32 %t, %tid.x;
	mov.u32 %at, tile;
	mad.lo.s32 %at, %t, 4, %at;
	mad.wide.u32 %mine, %t, 8, %buffer;
` + body + "\n}"
}

func compile(t testing.TB, body string) *Kernel {
	t.Helper()
	m, err := Parse(wrap(body))
	require.NoError(t, err)
	return m.Kernel("test")
}

const secondParam = 0x1122334455667788

func launchOn(b buffer, blocks, threads int, seed uint64) Launch {
	params := le.AppendUint64(le.AppendUint64(nil, bufferStart), secondParam)
	return Launch{Blocks: blocks, Threads: threads, Params: params, Memory: b, Seed: seed, StepLimit: 1 << 20}
}

// requireThreads runs body in one block under several seeds, and compares each thread's %r0 with want.
func requireThreads(t *testing.T, threads int, body string, want func(thread uint32) uint32) {
	t.Helper()
	k := compile(t, body+"\nst.global.u32 [%mine], %r0;")
	for seed := range uint64(5) {
		b := make(buffer, threads)
		require.NoError(t, k.Run(launchOn(b, 1, threads, seed)))
		for i, got := range b {
			require.Equal(t, uint64(want(uint32(i))), got, "thread %d, seed %d of %s", i, seed, body)
		}
	}
}

// mapAll runs an instruction from %r1 to %r0 over many inputs.
func mapAll(t *testing.T, instruction string, inputs []uint64) []uint64 {
	b := buffer(append([]uint64(nil), inputs...))
	k := compile(t, fmt.Sprintf(`
	mov.u32 %%r2, %%t;
NEXT:
	setp.ge.u32 %%p0, %%r2, %d; @%%p0 ret;
	mad.wide.u32 %%d0, %%r2, 8, %%buffer;
	ld.global.u32 %%r1, [%%d0];
	%s
	st.global.u32 [%%d0], %%r0;
	add.s32 %%r2, %%r2, 32;
	bra.uni NEXT;`, len(b), instruction))
	require.NoError(t, k.Run(launchOn(b, 1, 32, 0)))
	return b
}
