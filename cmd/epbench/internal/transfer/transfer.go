// Package transfer times and verifies the bulk transfers of package p2p.
package transfer

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/internal/hostmem"
)

// The operations.
const (
	Write     = "write"
	Read      = "read"
	SendRecv  = "sendrecv"
	Broadcast = "broadcast"
)

// Ops are the values of Spec.Op, and Memories those of Spec.Memory.
var (
	Ops      = []string{Write, Read, SendRecv, Broadcast}
	Memories = []string{"mesh", "go"}
)

const (
	maxIters    = 1_000_000
	maxBatch    = 1 << 16
	maxBlock    = 1 << 36
	maxInFlight = 1024
)

// Spec is what every rank does: each block size with each batch size.
type Spec struct {
	Op                  string
	BlockBytes, Batches []int
	Iters               int // 0 chooses by size
	Warmup              int
	InFlight            int
	Devices             int
	Memory              string // on the CPU
	Seed                uint64
}

// Sweep lists the settings that are compared.
type Sweep struct {
	Workers, Channels []int
	Repeats           int
}

// Result is one size on one setting. Times are rank 0's, in µs for a batch.
type Result struct {
	bench.Outcome
	BlockBytes int `json:"block_bytes"`
	Batch      int `json:"batch"`
	Workers    int `json:"workers"`
	Channels   int `json:"channels"`
	Iters      int `json:"iters"` // in each repeat

	// GBps is the bytes that rank 0 moved over the time that it took.
	GBps float64 `json:"gb_per_s"`
	// Latency is the mean time for each block.
	Latency float64 `json:"latency_us"`

	// Pace is the time from one batch's end to the next one's. CI95 is the interval of its median, and TailCI95
	// that of its p99, if there were batches enough.
	Pace     stats.Summary  `json:"batch_us"`
	CI95     stats.Interval `json:"ci95_us"`
	TailCI95 stats.Interval `json:"p99_ci95_us,omitzero"`

	Prepare  stats.Summary `json:"prepare_us"`
	Post     stats.Summary `json:"post_us"`
	Transfer stats.Summary `json:"transfer_us"`
}

// Report is the result of Run.
type Report struct {
	bench.Header
	bench.Outcome
	Op         string `json:"op"`
	Ranks      int    `json:"ranks"`
	Device     string `json:"device"`
	DeviceName string `json:"device_name"`
	Devices    int    `json:"devices"`
	Memory     string `json:"memory"`
	Transport  string `json:"transport"` // that was asked for
	Way        string `json:"way"`       // from rank 0 to rank 1
	Reason     string `json:"reason"`
	InFlight   int    `json:"in_flight"`
	Repeats    int    `json:"repeats"`

	Results  []Result        `json:"results"`
	Verdicts []stats.Verdict `json:"verdicts"` // for each size, if several settings ran
	Notes    []string        `json:"notes"`
}

type size struct{ block, batch int }

func (s size) String() string {
	return fmt.Sprintf("%s of %s", bench.Count(s.batch, "block"), humanize.IBytes(uint64(s.block)))
}

func (s Spec) sizes() (sizes []size) {
	for _, block := range s.BlockBytes {
		for _, batch := range s.Batches {
			sizes = append(sizes, size{block, batch})
		}
	}
	return sizes
}

func (s Spec) iters(of size) int {
	return cmp.Or(s.Iters, min(max((512<<20)/(of.block*of.batch), 8), 1000))
}

func inRange(flag string, most int, values ...int) error {
	if len(values) == 0 {
		return usage.Errorf("%s is empty", flag)
	}
	for _, value := range values {
		if value < 1 || value > most {
			return usage.Errorf("%s is %d, outside 1..%d", flag, value, most)
		}
	}
	return nil
}

func (s Spec) check(setup harness.Setup) error {
	err := cmp.Or(setup.Check(), inRange("--block-size", maxBlock, s.BlockBytes...), inRange("--batch", maxBatch, s.Batches...),
		inRange("--iters", maxIters, cmp.Or(s.Iters, 1)), inRange("--in-flight", maxInFlight, s.InFlight))
	switch {
	case err != nil:
		return err
	case s.Warmup < 0 || s.Warmup > maxIters:
		return usage.Errorf("--warmup is %d, outside 0..%d", s.Warmup, maxIters)
	case setup.Ranks < 2 || setup.Ranks%2 != 0 && s.Op != Broadcast:
		return usage.Errorf("the job has %s, but a broadcast needs 2 at least and the other operations run in pairs", bench.Count(setup.Ranks, "rank"))
	case s.Op == Broadcast && s.InFlight > 1:
		return usage.Errorf("--in-flight is %d, but broadcasts run one at a time", s.InFlight)
	case setup.Device == harness.CPU && s.Devices != 1:
		return usage.Errorf("--devices is %d, but it counts GPUs and the device is the CPU", s.Devices)
	case setup.Device != harness.CPU && s.Memory != Memories[0]:
		return usage.Errorf("--memory %s is for --device cpu", s.Memory)
	}
	if setup.Device != harness.CPU {
		gpus, err := harness.CountGPUs(setup.Device)
		if err := cmp.Or(err, inRange("--devices", gpus, s.Devices)); err != nil {
			return err
		}
	}
	if err := hostmem.Check(slices.Max(s.BlockBytes) * (slices.Max(s.Batches) + 2) * min(setup.LocalRanks(), 1024)); err != nil {
		return usage.Errorf("the largest batch %v", err)
	}
	return nil
}

var job = harness.NewJob("transfer", runRank)

// Run does the spec on every setting of the sweep, interleaved and repeated, each time on ranks of its own.
// Wrong bytes are no error here: see the report's Outcome, which is all that ranks other than 0 get.
func Run(ctx context.Context, setup harness.Setup, spec Spec, sweep Sweep, onProgress harness.ProgressFunc) (Report, error) {
	axes := bench.Axes{Workers: sweep.Workers, Channels: sweep.Channels}
	points := axes.Points()
	if err := inRange("--repeats", maxIters, sweep.Repeats); err != nil {
		return Report{}, err
	}
	if len(points) > 1 && sweep.Repeats < 2 {
		return Report{}, usage.Errorf("--repeats is 1, but it takes 2 at least to know the noise between settings")
	}
	for _, p := range points {
		setup.Workers, setup.Channels = p.Workers, p.Channels
		if err := spec.check(setup); err != nil {
			return Report{}, err
		}
	}

	runs, wrong := make([][]run, len(points)), ""
	_, err := stats.Interleave(len(points), sweep.Repeats, func(i int) ([]float64, error) {
		if onProgress != nil {
			onProgress(setup.Epoch, len(points)*sweep.Repeats)
		}
		setup.Epoch++
		setup.Workers, setup.Channels = points[i].Workers, points[i].Channels
		done, err := job.Do(ctx, setup, order{spec, sweep}, nil)
		for _, m := range done.Sizes {
			wrong = cmp.Or(wrong, m.Wrong)
		}
		runs[i] = append(runs[i], done)
		return nil, err
	})
	report := Report{Header: bench.NewHeader("transfer"), Outcome: bench.OutcomeOf(wrong)}
	if err != nil || !setup.Reports() {
		return report, err
	}

	report.Op, report.Ranks, report.Transport, report.InFlight, report.Repeats = spec.Op, setup.Ranks, setup.Transport, spec.InFlight, sweep.Repeats
	report.Device, report.DeviceName, report.Devices, report.Memory = setup.Device, runs[0][0].DeviceName, spec.Devices, spec.Memory
	report.Way, report.Reason = runs[0][0].Way, runs[0][0].Reason
	report.Verdicts, report.Notes = []stats.Verdict{}, append([]string{}, setup.Notes()...)
	if setup.Device != harness.CPU {
		report.Memory = "device"
	}
	for k, of := range spec.sizes() {
		var contenders []stats.Contender
		for i, p := range points {
			result := summarize(runs[i], k, of)
			result.Workers, result.Channels, result.Iters = p.Workers, p.Channels, spec.iters(of)
			if report.Results = append(report.Results, result); result.Verified {
				contenders = append(contenders, stats.Contender{Name: axes.Name(p), P50: result.Pace.P50, Interval: result.CI95})
			}
		}
		if len(contenders) > 1 {
			report.Verdicts = append(report.Verdicts, stats.Judge(of.String(), contenders))
		}
	}
	if len(points) > 1 && runs[0][0].Mapped {
		report.Notes = append(report.Notes, "the channels carried no payload, since the ranks map each other's memory: try --transport tcp")
	}
	return report, nil
}

// summarize joins the repeats of one size.
func summarize(repeats []run, index int, of size) Result {
	var all measurement
	var paces stats.Trials
	for _, r := range repeats {
		m := r.Sizes[index]
		all.Prepare, all.Post, all.Transfer = append(all.Prepare, m.Prepare...), append(all.Post, m.Post...), append(all.Transfer, m.Transfer...)
		all.Wrong, paces = cmp.Or(all.Wrong, m.Wrong), append(paces, m.Pace)
	}
	if len(paces) == 1 {
		paces = stats.Batches(paces[0])
	}
	pace := paces.Summary()
	return Result{
		Outcome: bench.OutcomeOf(all.Wrong), BlockBytes: of.block, Batch: of.batch,
		GBps: bench.GBps(float64(of.block*of.batch), pace.Mean), Latency: pace.Mean / float64(of.batch),
		Pace: pace, CI95: paces.Interval(), TailCI95: stats.TailInterval(paces),
		Prepare: stats.Summarize(all.Prepare), Post: stats.Summarize(all.Post), Transfer: stats.Summarize(all.Transfer),
	}
}
