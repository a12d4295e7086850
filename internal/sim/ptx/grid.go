package ptx

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"
)

// DefaultStepLimit is some ten seconds of interpreting.
const DefaultStepLimit = 1 << 28

const (
	longTurn     = 512 // instructions
	longestSleep = 2 * time.Millisecond
	spareGrids   = 8 // kept by each kernel, so that a steady launch allocates nothing
)

// Launch describes one run of a kernel.
type Launch struct {
	Blocks, Threads int
	Params          []byte
	Memory          Memory
	Multiprocessors int    // with [Kernel.Occupancy], bounds the resident blocks; 0 means 1
	Seed            uint64 // chooses the schedule
	// StepLimit bounds the warp instructions that a block may run without sleeping or reading the timer;
	// 0 means DefaultStepLimit.
	StepLimit int
	Stop      *atomic.Bool // optional; once it is set, Run returns ErrStopped
	Meter     *Meter       // optional; Run adds the launch's accesses to it
	// ReleasePause is how long the whole grid stands still after a store that releases.
	ReleasePause time.Duration
}

type block struct {
	index     int
	warps     []*warp
	live      int // threads
	steps     int
	waiting   bool // it has slept or read the timer since the grid last rested
	barriers  [barriersPerBlock]barrier
	releasing *barrier

	shared           []byte
	cells            []cell
	clock, orderedAt uint64
}

// A grid is the state of a launch. It runs on one goroutine.
type grid struct {
	Launch
	kernel *Kernel
	params []byte
	random rand.PCG

	blocks   []*block // the first resident are running; the rest are spare
	resident int
	running  *warp

	windows []window // by instruction
	regions []Region
	version uint64
	fences  uint32

	wrote bool // a store has been made since the grid last rested
	rests int
}

// Occupancy returns how many blocks of that size a multiprocessor holds: as few as a real one does at 64
// registers a thread, so that a kernel that needs more of them to be resident hangs here too.
func (k *Kernel) Occupancy(threads int) int {
	const mostBlocks, sharedBytes = 16, 96 << 10
	return min(maxThreads/roundUp(threads, warpSize), sharedBytes/max(k.SharedBytes, 1), mostBlocks)
}

// Run executes the kernel on the calling goroutine. What the kernel does wrong is returned as a [*Fault].
func (k *Kernel) Run(launch Launch) (err error) {
	switch {
	case launch.Blocks < 1:
		return fmt.Errorf("ptx: kernel %s: %d blocks, but at least 1 is needed", k.Name, launch.Blocks)
	case launch.Threads < 1 || launch.Threads > k.MaxThreads:
		return fmt.Errorf("ptx: kernel %s: %d threads a block is outside 1..%d", k.Name, launch.Threads, k.MaxThreads)
	case len(launch.Params) != k.ParamBytes:
		return fmt.Errorf("ptx: kernel %s takes %d bytes of parameters, not %d", k.Name, k.ParamBytes, len(launch.Params))
	}
	var g *grid
	select {
	case g = <-k.spare:
	default:
		g = &grid{kernel: k, params: alignedBytes(k.ParamBytes), windows: make([]window, len(k.code))}
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recovered := recover(); recovered != nil {
			err = g.explain(recovered)
		}
		g.forgetRegions()
		g.Launch = Launch{}
		select {
		case k.spare <- g:
		default:
		}
	}()
	g.Launch, g.resident, g.rests = launch, 0, 0
	g.StepLimit = cmp.Or(g.StepLimit, DefaultStepLimit)
	g.random.Seed(launch.Seed, 0)
	copy(g.params, launch.Params)
	return g.run()
}

func (g *grid) forgetRegions() {
	clear(g.windows)
	clear(g.regions)
	g.regions = g.regions[:0]
}

func (g *grid) run() error {
	capacity := max(g.Multiprocessors, 1) * g.kernel.Occupancy(g.Threads)
	for started := 0; started < g.Blocks || g.resident > 0; {
		for ; started < g.Blocks && g.resident < capacity; started++ {
			g.admit(started)
		}
		if g.Stop != nil && g.Stop.Load() {
			return ErrStopped
		}
		if version := g.Memory.Version(); version != g.version {
			g.version = version
			g.forgetRegions()
		}
		if idle := g.round(); idle {
			g.rest()
		}
	}
	return nil
}

func (g *grid) admit(index int) {
	k := g.kernel
	if g.resident == len(g.blocks) {
		g.blocks = append(g.blocks, &block{
			shared: alignedBytes(len(k.declared)),
			cells:  make([]cell, len(k.declared)>>k.cellShift),
		})
	}
	b := g.blocks[g.resident]
	g.resident++
	b.index, b.live, b.steps, b.waiting = index, g.Threads, 0, false
	clear(b.barriers[:])
	for i := range b.shared {
		b.shared[i] = Poison
	}
	b.order()
	warps := roundUp(g.Threads, warpSize) / warpSize
	b.warps = slices.Grow(b.warps[:0], warps)[:warps]
	for i, w := range b.warps {
		if w == nil {
			w = &warp{grid: g, block: b, registers: make([]row, k.slots), predicates: make([]uint32, k.predicates)}
			b.warps[i] = w
		}
		w.index = i
		w.reset(g.Threads)
	}
}

func shuffle[T any](random *rand.PCG, items []T) {
	for i := len(items) - 1; i > 0; i-- {
		j := random.Uint64() % uint64(i+1)
		items[i], items[j] = items[j], items[i]
	}
}

// round gives the resident blocks a turn each, retires those that end, and reports whether all are only waiting.
func (g *grid) round() (idle bool) {
	shuffle(&g.random, g.blocks[:g.resident])
	idle = true
	for i := g.resident - 1; i >= 0; i-- {
		b := g.blocks[i]
		if !b.waiting && g.random.Uint64()%4 == 0 {
			idle = false
			continue
		}
		if busy := g.advance(b); busy || !b.waiting || b.live == 0 {
			idle = false
		}
		if b.live == 0 {
			g.resident--
			g.blocks[i], g.blocks[g.resident] = g.blocks[g.resident], b
		}
	}
	return idle
}

// advance runs a block's warps in random order and for random lengths. It reports whether one was cut short.
func (g *grid) advance(b *block) (busy bool) {
	shuffle(&g.random, b.warps)
	for _, w := range b.warps {
		if w.unblocked() == 0 {
			continue
		}
		budget := longTurn
		if dice := g.random.Uint64(); w.paused == 0 {
			budget = int(dice>>8%longTurn) >> [4]uint{0, 0, 2, 6}[dice%4]
		}
		g.running = w
		steps := w.turn(budget)
		busy = busy || steps == budget
		if b.steps += steps; b.steps > g.StepLimit {
			w.fault(StepLimit, &g.kernel.code[w.executing], 0, "the block ran %d instructions without ending or sleeping", g.StepLimit)
		}
	}
	if b.live > 0 && !slices.ContainsFunc(b.warps, func(w *warp) bool { return w.unblocked() != 0 }) {
		g.deadlock(b)
	}
	return busy
}

func (g *grid) deadlock(b *block) {
	w := b.warps[slices.IndexFunc(b.warps, func(w *warp) bool { return w.live != 0 })]
	if i := slices.IndexFunc(b.warps, func(w *warp) bool { return w.atCollective != 0 }); i >= 0 {
		w = b.warps[i]
	}
	lane := firstLane(cmp.Or(w.atCollective, w.live))
	w.fault(Deadlock, &g.kernel.code[w.pcs[lane]], lane, "the threads that it waits for are all waiting elsewhere")
}

// rest gives the core away, for longer the longer the kernel has done nothing but wait.
func (g *grid) rest() {
	const yields = 8
	if g.wrote {
		g.wrote, g.rests = false, 0
	}
	for _, b := range g.blocks[:g.resident] {
		b.waiting = false
	}
	if g.rests++; g.rests <= yields {
		runtime.Gosched()
	} else {
		time.Sleep(min(time.Duration(g.rests-yields)*20*time.Microsecond, longestSleep))
	}
}
