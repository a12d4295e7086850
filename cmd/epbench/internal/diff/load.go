package diff

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/textfile"
	"github.com/epmesh/epmesh/cmd/epbench/internal/transfer"
)

// saved is a report of any kind, as a list of results.
type saved struct {
	path, kind string
	results    []result
}

// result is what is compared of one setting.
type result struct {
	Setting
	identity []harness.Setting
	verified bool
	oneStart bool // of the ranks, with no repeats

	p50, p99        estimate
	registeredBytes int

	// These are no settings, but times that differ in them are unlike. One that a report lacks is empty.
	deviceName, clock string
	ways              []string
}

var readers = map[string]func(text []byte) ([]result, error){"run": readRun, "sweep": readSweep, "transfer": readTransfer}

func load(path string) (saved, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return saved{}, err
	}
	var header bench.Header
	var syntax *json.SyntaxError
	switch err := json.Unmarshal(text, &header); {
	case errors.As(err, &syntax):
		return saved{}, fmt.Errorf("not one JSON object (line %d: %w): save the standard output, and nothing else, of run, sweep or transfer with --json",
			1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
	case err != nil || header.Report == "":
		return saved{}, errors.New(`not a report of epbench: it needs "report", a name, and "format_version", an integer`)
	case readers[header.Report] == nil:
		return saved{}, fmt.Errorf("a report of %s, but only those of run, sweep and transfer can be compared", header.Report)
	case header.Version != bench.FormatVersion:
		return saved{}, fmt.Errorf("its format_version is %d, but this epbench reads %d", header.Version, bench.FormatVersion)
	}
	results, err := readers[header.Report](text)
	if wrongType, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("line %d: epbench writes no JSON %s there: make the report again", 1+bytes.Count(text[:wrongType.Offset], []byte("\n")), wrongType.Value)
	}
	if err == nil && len(results) == 0 {
		err = errors.New("it has no results")
	}
	return saved{path, header.Report, results}, err
}

func readRun(text []byte) ([]result, error) {
	var r bench.RunReport
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, err
	}
	r.PeerWays = bench.WaysOf(r.Peers)
	only, err := roundResult(&r.Measurement, r.Clock)
	only.oneStart, only.p50.noiseUnknown = true, r.Iters == 1
	return []result{only}, err
}

func readSweep(text []byte) ([]result, error) {
	var r bench.SweepReport
	err := json.Unmarshal(text, &r)
	results := make([]result, len(r.Results))
	for i := 0; i < len(results) && err == nil; i++ {
		results[i], err = roundResult(&r.Results[i], r.Clock)
	}
	return results, err
}

func roundResult(m *bench.Measurement, clock string) (result, error) {
	p := m.Point()
	r := result{
		Setting:  Setting{&Layer{p.Tokens, p.DType, p.IDType, p.Combine, p.CombineDType}, nil, p.Transport, p.Workers, p.Channels},
		identity: m.Identity(), verified: m.Verified, registeredBytes: m.RegisteredBytes,
		deviceName: m.DeviceName, clock: clock, ways: m.PeerWays,
	}
	err := checkTimes(m.Device, m.CI95)
	if m.Round.P50 <= 0 {
		err = errors.New("round_us.p50 is missing or not positive")
	}
	r.p50, r.p99 = estimates(m.Round, m.CI95, m.TailCI95)
	return r, err
}

func readTransfer(text []byte) (results []result, err error) {
	var r transfer.Report
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, err
	}
	for _, m := range r.Results {
		err = cmp.Or(err, checkTimes(r.Device, m.CI95))
		if !m.CI95.Contains(m.Pace.P50) { // A report may lack batch_us, but the median is its interval's middle.
			m.Pace.P50 = math.Sqrt(m.CI95[0] * m.CI95[1])
		}
		next := result{
			Setting: Setting{nil, &Blocks{m.BlockBytes, m.Batch}, r.Transport, m.Workers, m.Channels},
			identity: []harness.Setting{
				harness.Flag("--op", r.Op), harness.Flag("--device", r.Device), harness.Flag("--devices", r.Devices),
				harness.Flag("--memory", r.Memory), harness.Flag("--ranks", r.Ranks), harness.Flag("--in-flight", r.InFlight),
				harness.Flag("--transport", r.Transport), harness.Flag("--workers", m.Workers), harness.Flag("--channels", m.Channels),
				harness.Flag("--block-size", m.BlockBytes), harness.Flag("--batch", m.Batch),
			},
			verified: m.Verified, oneStart: r.Repeats == 1, deviceName: r.DeviceName,
		}
		if r.Way != "" {
			next.ways = []string{r.Way}
		}
		next.p50, next.p99 = estimates(m.Pace, m.CI95, m.TailCI95)
		next.p50.noiseUnknown = next.oneStart && m.Iters == 1
		results = append(results, next)
	}
	return results, err
}

func checkTimes(device string, ci95 stats.Interval) error {
	switch {
	case device == harness.Simulator:
		return errors.New("its times are the simulator's, which say nothing of speed")
	case ci95[0] <= 0 || ci95[1] < ci95[0]:
		return fmt.Errorf("ci95_us is missing or no interval: %v", ci95)
	}
	return nil
}

// estimates gives a p99 that has no interval the median's noise, which is the least that it can have.
func estimates(times stats.Summary, median, tail stats.Interval) (p50, p99 estimate) {
	p50 = estimate{value: times.P50, below: median.Spread(), above: median.Spread()}
	if tail[0] <= 0 || !tail.Contains(times.P99) {
		return p50, estimate{times.P99, p50.below, p50.above, true}
	}
	return p50, estimate{value: times.P99, below: times.P99 / tail[0], above: tail[1] / times.P99}
}

// find returns the result that has the same settings as another, or nil.
func (s saved) find(like *result) *result {
	if i := slices.IndexFunc(s.results, func(r result) bool { return slices.Equal(r.identity, like.identity) }); i >= 0 {
		return &s.results[i]
	}
	return nil
}

// supports refuses a report that lacks a figure which the rules bound.
func (s saved) supports(rules Rules) error {
	for _, r := range s.results {
		switch {
		case rules.P99Percent != nil && r.p99.value <= 0:
			return errors.New("it has no p99: make it again, or leave out --p99-threshold")
		case rules.MemoryPercent != nil && r.registeredBytes <= 0:
			return errors.New("it has no registered_bytes, which only run and sweep report: leave out --memory-threshold")
		}
	}
	return nil
}
