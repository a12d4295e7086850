package device

import "github.com/epmesh/epmesh/internal/wire"

// Kernel names one of a GPU's kernels.
type Kernel int

// The kernels. A step has one for each half, unless a waiting kernel must be one block.
const (
	DispatchSend    Kernel = iota
	DispatchReceive        // DispatchPlan in every block, then DispatchScatter
	DispatchPlan           // waits for the sources and adds up their counts, in one block
	DispatchScatter
	CombineCopy
	CombineSend
	CombineReceive
	CombineSendFP8
	CombineReceiveFP8
	AlongSend // the dispatch of a chunk: these three
	AlongAdmit
	AlongScatter
	AlongFinish // after a chunk's combine, for lost tokens or gradients
	WriteActive
	CheckProbe
	KernelCount
)

// What the kernels are compiled for.
const (
	WarpThreads = 32

	// The bytes of a row that one warp takes at a time.
	PackBytes = 2048
	CopyBytes = 2048
	SumBytes  = 512

	// A block of DispatchSend numbers a chunk of tokens at a time, within both of these bounds.
	ThreadSlots    = 4
	MaxChunkTokens = 256

	// DispatchReceive keeps its table in shared memory, which has room for this much.
	SharedTableWords = 34*256 + 1
	SharedRanks      = 256

	// Small blocks spread a small step over more multiprocessors. A large one stands for a whole multiprocessor.
	SmallBlock = 256
	LargeBlock = 1024
)

// Grid is the size of a launch.
type Grid struct{ Blocks, Threads int }

// Warps returns the number of warps in all blocks.
func (g Grid) Warps() int { return g.Blocks * g.Threads / WarpThreads }

// Launch is one launch of a kernel, with what the plan has chosen for it.
type Launch struct {
	Kernel Kernel
	Grid

	NumberingBlocks, ChunkTokens int // of DispatchSend
	SumBytes                     int // of a row, for one warp
	// Of CombineReceive: whether it waits for the peers, and whether it then sums.
	Waits, Sums bool
}

// Geometry is what a launch plan must know of a GPU.
type Geometry struct {
	Multiprocessors int
	// Largest is the largest grid that is worth launching for each kernel, within the caller's budget.
	Largest [KernelCount]Grid
	// OneBlockWaits says that a kernel that waits for peers must be one block.
	OneBlockWaits bool
	// HostInboxes says that some peer's inbox is in host memory.
	HostInboxes bool
}

// Spread returns a grid with a warp for each piece of work, or with as many as fit. It is for a launch that
// waits for no peer. Its blocks have at least the given number of threads.
func (g *Geometry) Spread(kernel Kernel, pieces, leastThreads int) Grid {
	largest := g.Largest[kernel]
	threads := max(largest.Threads, wire.RoundUp(leastThreads, WarpThreads))
	return Grid{max(1, min(largest.Blocks*largest.Threads/threads, wire.DivideUp(pieces*WarpThreads, threads))), threads}
}

// OneBlock returns a grid with a thread for each rank.
func OneBlock(ranks int) Grid { return Grid{1, wire.RoundUp(ranks, WarpThreads)} }

// hostInboxBlocks bounds a grid of which every block polls host memory. The bus limits such a step anyway.
const hostInboxBlocks = 24

// Waiting returns a grid whose blocks all wait for peers, with a thread for each rank.
//
// It leaves an eighth of the multiprocessors empty. What the peers wait for may be queued on this GPU's other
// stream: the other step's send, or a kernel of the caller's that needs whole multiprocessors.
func (g *Geometry) Waiting(pieces, ranks int) Grid {
	most := max(1, g.Multiprocessors-wire.DivideUp(g.Multiprocessors, 8))
	if g.HostInboxes {
		most = min(most, hostInboxBlocks)
	}
	blocks := max(1, min(most, wire.DivideUp(pieces*WarpThreads, SmallBlock)))
	threads := max(SmallBlock, wire.RoundUp(ranks, WarpThreads), wire.DivideUp(pieces, blocks)*WarpThreads)
	return Grid{blocks, min(threads, LargeBlock)}
}

// ExpectedRecords estimates the records that a rank receives in a step. Only the device knows what the peers
// have, so this takes their batches for full and their routing for even. A wrong estimate costs only time.
func ExpectedRecords(l *wire.Layout, c *Call) int {
	if l.Ranks == 1 {
		return c.Tokens
	}
	return l.MaxTokens * min(l.Ranks, l.TopK)
}
