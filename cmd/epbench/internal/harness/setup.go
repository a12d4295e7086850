// Package harness sets up the ranks of a benchmark: their mesh, their device and the messages between them.
//
// A [Job] is the short way. It runs one function on every rank, whether this process starts the ranks or is
// one of them, and makes any rank's failure everyone's. Work whose ranks come and go uses package launch
// and [Connect] instead.
package harness

import (
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cuda"
)

// The devices.
const (
	CPU       = "cpu"
	CUDA      = "cuda"
	Simulator = "cuda-sim"
)

// InProcess is the transport whose ranks are goroutines.
const InProcess = "inproc"

// Transports are the values of Setup.Transport.
var Transports = []string{"auto", "shm", "tcp", "rma", InProcess}

// Setup is where and how the ranks run. Its fields are epbench's flags, and its errors name them.
type Setup struct {
	Ranks int // to start on this host, or with Store, in the job

	// Store makes this process one rank, which Resolve finds in the environment.
	Store, Job string
	Identity   Identity
	Etcd       Etcd
	NetDevices string
	// Epoch tells apart the meshes that one job opens in its store, one after the other.
	Epoch int

	Transport         string
	Workers, Channels int
	Timeout           time.Duration

	Device          string // empty for a GPU if there is one
	Window          string // auto, host or device
	Multiprocessors int
	Threads         int  // of each rank's CPU kernels; 0 is 1
	Bind            bool // whether ranks are pinned to CPUs
	// Phased makes the ranks goroutines that share one GPU and one stream. See [Lead].
	Phased bool

	Verbose bool
}

// Resolve checks a setup, and fills in the device and, with a store, the rank and their number.
func (s *Setup) Resolve() error {
	if s.Phased && s.Transport == "auto" {
		s.Transport = InProcess
	}
	if s.Store != "" && !s.Phased {
		var err error
		if s.Identity, err = identify(os.LookupEnv); err != nil {
			return err
		}
		s.Ranks = s.Identity.Ranks
	}
	if err := s.Check(); err != nil {
		return err
	}
	switch s.Device {
	case "":
		s.Device = CPU
		if count, err := cuda.Count(); err == nil && count > 0 {
			s.Device = CUDA
		}
	case CUDA, Simulator:
		if _, err := CountGPUs(s.Device); err != nil {
			return err
		}
	}
	if s.Device == CPU && s.Phased {
		return usage.Errorf("--phased is for a GPU, but the device is cpu")
	}
	if s.Device == CPU && (s.Window != "auto" || s.Multiprocessors != 0) {
		return usage.Errorf("--window and --multiprocessors are for a GPU, but the device is cpu")
	}
	if s.Device != CPU && s.Threads > 1 {
		return usage.Errorf("--threads is for the CPU kernels, but the device is %s: add --device cpu", s.Device)
	}
	return nil
}

// Check refuses values and combinations that make no sense.
func (s *Setup) Check() error {
	switch {
	case s.Ranks < 1 || s.Ranks > wire.MaxRanks:
		return usage.Errorf("%d ranks are outside 1..%d", s.Ranks, wire.MaxRanks)
	case s.Workers < 1 || s.Workers > maxWorkers:
		return usage.Errorf("--workers is %d, outside 1..%d", s.Workers, maxWorkers)
	case s.Channels < 1 || s.Channels > maxChannels:
		return usage.Errorf("--channels is %d, outside 1..%d", s.Channels, maxChannels)
	case s.Threads < 0 || s.Threads > maxThreads:
		return usage.Errorf("--threads is %d, outside 1..%d", s.Threads, maxThreads)
	case s.Timeout <= 0:
		return usage.Errorf("--timeout is %v but must be positive", s.Timeout)
	case s.Multiprocessors < 0:
		return usage.Errorf("--multiprocessors is %d but must be positive, or 0 for all", s.Multiprocessors)
	case s.Phased && s.Store != "":
		return usage.Errorf("--phased keeps all ranks in this process, so it cannot go with --store")
	case s.Phased && s.Transport != InProcess && s.Transport != "auto":
		return usage.Errorf("--phased keeps all ranks in this process, so --transport cannot be %s: use inproc, or leave it out", s.Transport)
	case s.Transport == InProcess && s.Store != "":
		return usage.Errorf("--transport inproc keeps all ranks in this process, so it cannot go with --store")
	case s.Store == "" && s.Job != "":
		return usage.Errorf("--job names the ranks that meet in a store: give --store too")
	case s.Store == "" && s.NetDevices != "":
		return usage.Errorf("--net-devices needs --store: the ranks that --ranks starts use loopback only")
	}
	return s.checkStore()
}

const maxWorkers, maxChannels, maxThreads = 64, 64, 1024

// CountGPUs returns how many devices of a kind there are, CUDA or Simulator, or why there is none.
func CountGPUs(kind string) (int, error) {
	if kind == Simulator {
		if err := installSimulator(); err != nil {
			return 0, err
		}
	}
	count, err := cuda.Count()
	if err != nil {
		return 0, fmt.Errorf("--device %s: %w", kind, err)
	}
	return count, nil
}

// Reports says whether this process is the one to print results: the parent of the ranks, or rank 0.
func (s *Setup) Reports() bool { return s.Store == "" || s.Identity.Rank == 0 }

// LocalRanks is how many ranks are known to share this host.
func (s *Setup) LocalRanks() int {
	if s.Store == "" {
		return s.Ranks
	}
	return s.Identity.LocalRanks
}

// OnOneHost reports whether all ranks are known to be on this host.
func (s *Setup) OnOneHost() bool { return s.LocalRanks() == s.Ranks }

// Notes returns what a reader of times that were measured on this setup must know.
func (s *Setup) Notes() []string {
	var notes []string
	workers := s.Workers
	if s.Transport == InProcess || s.Transport == "shm" {
		workers = 1 // the others have nothing to send
	}
	// With a store, the launcher may have bound this process to its own share of the cores.
	ranks, cores := s.Ranks, runtime.NumCPU()
	if s.Store != "" || s.Phased { // one thread enqueues for all phased ranks
		ranks = 1
	}
	if threads := ranks * max(workers, s.Threads); threads > cores {
		notes = append(notes, fmt.Sprintf("more threads than cores: %d threads (ranks × workers or --threads) share %d cores, so times may include waiting for one",
			threads, cores))
	}
	if s.Transport == InProcess && s.Workers*s.Channels > 1 {
		notes = append(notes, "inproc has no workers or channels, so their numbers change nothing")
	}
	if s.OnOneHost() && s.Ranks > 1 && s.Transport == "tcp" {
		notes = append(notes, "tcp ran over loopback on one host, which says little about a network")
	}
	if s.Store == "" && s.Ranks > 1 && s.Transport == "rma" {
		notes = append(notes, "rma ran on one host, over UCX's shared-memory lanes or loopback and not a NIC")
	}
	if s.Phased {
		notes = append(notes, "the ranks took each half in turn on one card, and times are the whole divided by the ranks: "+
			"they hold all the kernels' work, and show nothing of NVLink")
	}
	switch s.Device {
	case Simulator:
		notes = append(notes, "the kernels ran on the simulator: these times are the interpreter's on the CPU, and say nothing of a GPU")
	case CUDA:
		// A launcher may show each rank only its own GPU.
		if count, _ := cuda.Count(); s.Store == "" && !s.Phased && s.Ranks > count {
			notes = append(notes, fmt.Sprintf("%d ranks share %d GPU(s), so times include waiting for a turn on one", s.Ranks, count))
		}
	}
	return notes
}

func (s *Setup) logger(rank int) *slog.Logger {
	options := slog.HandlerOptions{Level: slog.LevelWarn}
	if s.Verbose {
		options.Level = slog.LevelDebug
	}
	return slog.New(slog.NewTextHandler(os.Stderr, &options)).With("rank", rank)
}
