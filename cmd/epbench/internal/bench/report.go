package bench

import (
	"errors"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
)

// FormatVersion changes when a field of a report is removed or changes its meaning.
const FormatVersion = 1

// Header begins every report.
type Header struct {
	Report  string `json:"report"` // the subcommand
	Version int    `json:"format_version"`
}

// NewHeader returns the header for a subcommand's report.
func NewHeader(command string) Header { return Header{command, FormatVersion} }

// Platform is what a report's ranks ran on.
type Platform struct {
	Ranks           int    `json:"ranks"`
	Device          string `json:"device"`
	DeviceName      string `json:"device_name"` // rank 0's
	Window          string `json:"window"`
	Multiprocessors int    `json:"multiprocessors,omitempty"`
	Threads         int    `json:"threads,omitempty"` // of a rank's CPU kernels
	Transport       string `json:"transport"`
	Workers         int    `json:"workers"`
	Channels        int    `json:"channels"`
	// Phased says that the ranks shared one stream, and that times are the whole divided by their number.
	Phased bool `json:"phased,omitempty"`
}

// PlatformOf describes a rank's setup and device.
func PlatformOf(r *harness.Rank) Platform {
	s, threads := &r.Setup, 0
	if s.Device == harness.CPU {
		threads = max(s.Threads, 1)
	}
	return Platform{
		Ranks: s.Ranks, Device: s.Device, DeviceName: r.Device.Kernels.String(), Window: r.Device.Window(), Threads: threads,
		Multiprocessors: s.Multiprocessors, Transport: s.Transport, Workers: s.Workers, Channels: s.Channels, Phased: s.Phased,
	}
}

// Outcome says whether every rank's results were the reference's.
type Outcome struct {
	Verified bool   `json:"verified"`
	Wrong    string `json:"wrong,omitempty"` // the first difference
}

// OutcomeOf returns the outcome of checks that found the given difference, or none.
func OutcomeOf(wrong string) Outcome { return Outcome{wrong == "", wrong} }

// Err returns nil if the outcome is verified.
func (o Outcome) Err() error {
	if o.Verified {
		return nil
	}
	return errors.New("wrong result: " + o.Wrong)
}

// Measurement is the time of one workload's round on one platform: the heart of a run's report, and each
// result of a sweep's. Bytes and bandwidths are those of the average rank in the average round.
type Measurement struct {
	Outcome
	Platform
	Workload
	RoutingDigest string `json:"routing_digest"`

	Round stats.Summary  `json:"round_us"`
	CI95  stats.Interval `json:"ci95_us"` // of Round.P50
	// TailCI95 is that of Round.P99, if there were rounds enough.
	TailCI95 stats.Interval `json:"p99_ci95_us,omitzero"`

	// LogicalBytes is the rows that experts receive, with scales, and the outputs that slots get back.
	LogicalBytes float64 `json:"logical_bytes"`
	LogicalGBps  float64 `json:"logical_gb_per_s"`
	// WireBytes is the payload that the channels carried. Peers that read a window in place need none.
	WireBytes float64 `json:"wire_bytes"`
	WireGBps  float64 `json:"wire_gb_per_s"`

	// PeerWays is in a sweep's results, which have no list of peers. See [WaysOf].
	PeerWays []string `json:"peer_ways,omitempty"`

	RegisteredBytes int      `json:"registered_bytes"` // by the rank that has most
	Notes           []string `json:"notes"`
}

func (m *Measurement) setTimes(batches stats.Trials) {
	m.Round, m.CI95, m.TailCI95 = batches.Summary(), batches.Interval(), stats.TailInterval(batches)
	m.LogicalGBps, m.WireGBps = GBps(m.LogicalBytes, m.Round.P50), GBps(m.WireBytes, m.Round.P50)
}

// RunReport is the result of Run.
type RunReport struct {
	Header
	Measurement
	Iters int    `json:"iters"`
	Clock string `json:"clock"`

	DispatchTime stats.Summary `json:"dispatch_us"`
	CombineTime  stats.Summary `json:"combine_us"`
	// Halves says where those two come from.
	Halves  string       `json:"halves"`
	Kernels *KernelTimes `json:"kernels_us,omitempty"` // if phased

	Cost  *CostReport  `json:"cost,omitempty"`        // on the simulator
	Copy  *CopyReport  `json:"device_copy,omitempty"` // on a GPU, unless phased
	Peers []PeerReport `json:"peers"`                 // of rank 0

	// Samples is each round's time in µs. Reports that are printed leave it out.
	Samples []float64 `json:"samples_us,omitempty"`
}

// KernelTimes is the time for each rank of each phase, under the name of that half's kernel.
type KernelTimes struct {
	DispatchSend    stats.Summary `json:"dispatch_send"`
	DispatchReceive stats.Summary `json:"dispatch_receive"`
	CombineSend     stats.Summary `json:"combine_send"`
	CombineReceive  stats.Summary `json:"combine_receive"`
}

// CopyReport is a device-to-device copy that reads and writes as many bytes as a round must at the least,
// timed in the same run by the same clock.
type CopyReport struct {
	Bytes int           `json:"bytes"`
	Time  stats.Summary `json:"time_us"`
	GBps  float64       `json:"gb_per_s"`
	// Share is the round's bandwidth over the copy's, both counting bytes read and bytes written.
	Share float64 `json:"round_share"`
}

// PeerReport is how a rank reaches a peer.
type PeerReport struct {
	Rank         int      `json:"rank"`
	Way          string   `json:"way"`
	Reason       string   `json:"reason"`
	ChannelBytes []uint64 `json:"channel_bytes"` // over all timed rounds
}

// WaysOf returns the ways to some peers, sorted and each once.
func WaysOf(peers []PeerReport) (names []string) {
	for _, peer := range peers {
		names = append(names, peer.Way)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// GBps returns the bandwidth of bytes in a time in µs.
func GBps(bytes, microseconds float64) float64 {
	if microseconds <= 0 {
		return 0
	}
	return bytes / microseconds / 1e3
}
