package ptx

const (
	warpSize       = 32
	allLanes       = 1<<warpSize - 1
	maxThreads     = 1024
	maxSharedBytes = 48 << 10
)

// Poison is the byte that fills whatever a kernel has not written.
const Poison = 0xcd

const poisonWord = Poison * 0x0101010101010101

// A row is one register in every lane of a warp. Bits above the register's width are arbitrary, so every
// instruction narrows its inputs to its own type.
type row [warpSize]uint64

func (r *row) fill(value uint64) {
	for i := range r {
		r[i] = value
	}
}

// set computes every lane. It is small enough to be inlined together with f.
func (r *row) set(f func(i int) uint64) {
	for i := range r {
		r[i] = f(i)
	}
}

// where returns the mask of the lanes in which f holds.
func where(f func(i int) bool) (mask uint32) {
	for i := range warpSize {
		var bit uint32
		if f(i) {
			bit = 1
		}
		mask |= bit << i
	}
	return mask
}

var typeBits = map[string]int{
	"pred": 1,
	"b8":   8, "u8": 8, "s8": 8,
	"b16": 16, "u16": 16, "s16": 16, "f16": 16, "bf16": 16,
	"b32": 32, "u32": 32, "s32": 32, "f32": 32, "f16x2": 32, "bf16x2": 32,
	"b64": 64, "u64": 64, "s64": 64, "f64": 64,
}

type operandKind uint8

const (
	isAbsent operandKind = iota
	isRegister
	isPredicate
	isConstant
)

type operand struct {
	fixed *row   // a constant, in every lane
	slot  int32  // a register's row, or a predicate's mask
	flip  uint32 // all ones for a negated predicate
	kind  operandKind
	bits  uint8
}

// Predicate 0 is never written, so it is false.
const firstPredicate = 1

var (
	never  = operand{kind: isPredicate}
	always = operand{kind: isPredicate, flip: allLanes}
	absent = operand{fixed: new(row)}
)

// flow says how the scheduler treats an instruction.
type flow uint8

const (
	flowCompute    flow = iota // calls compute
	flowExec                   // calls exec
	flowBranch                 // goes to target
	flowExit                   // ends the lanes
	flowCollective             // calls exec once the lanes in src[memberMask] have arrived
	flowBarrier                // waits for the block
	flowPause                  // calls exec, then lets others run
)

// A computeFunc fills every lane of d, active or not, so it must accept any input. d may be one of the inputs.
type computeFunc func(d, a, b, c *row)

// An execFunc carries an instruction out in the lanes of mask.
type execFunc func(w *warp, in *instr, mask uint32)

type instr struct {
	flow    flow
	aligned bool // a barrier that a warp must reach as one
	target  int32
	guard   operand
	compute computeFunc
	exec    execFunc
	dst     [4]operand
	src     [5]operand
	access  access

	pc   int32
	line int
	name string
}
