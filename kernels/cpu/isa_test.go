package cpu

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// eachISA runs test on every family of row routines that this processor has.
func eachISA[T interface{ Run(string, func(T)) bool }](t T, test func(T)) {
	defer func(was instructionSet) { activeISA = was }(activeISA)
	for activeISA = range bestISA() + 1 {
		t.Run(ISA(), test)
	}
}

const guardByte = 0xa5

// An arena is memory that ends at an inaccessible page.
type arena []byte

func newArena(t testing.TB, bytes int) arena {
	page := os.Getpagesize()
	bytes = (bytes/page + 2) * page
	memory, err := unix.Mmap(-1, 0, bytes+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(memory)) })
	require.NoError(t, unix.Mprotect(memory[bytes:], unix.PROT_NONE))
	return memory[:bytes:bytes]
}

// guarded returns n elements that end gap elements short of the arena's end, so that a gap of 0 makes any access past
// them fault. The function reports whether the guard bytes on both sides are intact.
func guarded[E any](a arena, n, gap int) ([]E, func() bool) {
	size := int(unsafe.Sizeof(*new(E)))
	start := len(a) - (n+gap)*size
	before, after := a[start-512:start], a[start+n*size:]
	for i := start - len(before); i < len(a); i++ {
		a[i] = guardByte
	}
	return unsafe.Slice((*E)(unsafe.Add(unsafe.Pointer(&a[0]), min(start, len(a)-size))), n), func() bool {
		for _, guard := range [][]byte{before, after} {
			for _, b := range guard {
				if b != guardByte {
					return false
				}
			}
		}
		return true
	}
}

func TestEnvironmentCapsTheISAAndNeverRaisesIt(t *testing.T) {
	assert.Equal(t, isaGo, capISA(isaAVX512, "go"))
	assert.Equal(t, isaAVX2, capISA(isaAVX512, "avx2"))
	assert.Equal(t, isaAVX512, capISA(isaAVX512, ""))
	assert.Equal(t, isaAVX2, capISA(isaAVX2, "avx512"))
	assert.Equal(t, isaGo, capISA(isaGo, "avx2"))
}

func TestRowRoutinesKeepTheirArgumentsOnTheStack(t *testing.T) {
	eachISA(t, func(t *testing.T) {
		assert.Zero(t, testing.AllocsPerRun(10, func() {
			var row, sum [300]uint16
			var codes, copied [300]byte
			var scales [3]float32
			quantizeRow(codes[:], scales[:], row[:], nil, false, false)
			sumRows(sum[:], []*uint16{&row[0]}, []float32{1}, false)
			var packed struct {
				codes  [304]byte
				scales [3]float32
			}
			sumFP8Rows(sum[:], []*byte{&packed.codes[0]}, len(packed.codes), []float32{1}, &row[0], false)
			scatterRow([]*byte{&copied[0]}, codes[:], true)
			fenceStreams()
		}))
	})
}
