package diff

import (
	"encoding/json"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/transfer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

const pass, fail, badInput, cannotTell = 0, 1, 2, 3

func around(value, spread float64) stats.Interval {
	return stats.Interval{value / spread, value * spread}
}

// measured makes up a result with a p99 of 200 µs.
func measured(p50, spread float64, changes ...func(*bench.Measurement)) bench.Measurement {
	m := bench.Measurement{
		Outcome: bench.OutcomeOf(""), Platform: bench.Platform{Device: "cuda", DeviceName: "GPU 0 (A)", Transport: "auto", Workers: 1, Channels: 1},
		Round: stats.Summary{P50: p50, P99: 200}, CI95: around(p50, spread), TailCI95: around(200, 1.02),
		PeerWays: []string{"device"}, RegisteredBytes: 1000,
	}
	for _, change := range changes {
		change(&m)
	}
	return m
}

func sweep(results ...bench.Measurement) bench.SweepReport {
	return bench.SweepReport{Header: bench.NewHeader("sweep"), Results: results}
}

func save(t *testing.T, report any) string {
	text, err := json.Marshal(report)
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "report.json")
	require.NoError(t, os.WriteFile(path, text, 0o600))
	return path
}

// verdict returns the exit status that a comparison calls for.
func verdict(t *testing.T, old, now any, rules Rules) (int, Report) {
	report, err := Compare(save(t, old), save(t, now), rules)
	switch {
	case err != nil:
		require.True(t, usage.Is(err), err)
		return badInput, report
	case errors.Is(report.Err(), ErrCannotTell):
		return cannotTell, report
	case report.Err() != nil:
		return fail, report
	}
	return pass, report
}

func second(m *bench.Measurement) { m.Channels = 2 }
func wrong(m *bench.Measurement)  { m.Verified = false }

func TestStrictRulesPassOnlyWhatIsShownToBeWithinTheBound(t *testing.T) {
	steady, other := measured(100, 1.01), measured(100, 1.01, second)
	run := func(iters int, way string) bench.RunReport {
		return bench.RunReport{Header: bench.NewHeader("run"), Measurement: steady, Iters: iters, Peers: []bench.PeerReport{{Way: way}}}
	}
	on := func(name string) func(*bench.Measurement) { return func(m *bench.Measurement) { m.DeviceName = name } }
	otherClock := sweep(steady)
	otherClock.Clock = "another"
	for name, c := range map[string]struct {
		old, now        any
		lenient, strict int
		doubt           string
	}{
		"equal":                     {sweep(steady), sweep(steady), pass, pass, ""},
		"equal at a precision of 5": {sweep(measured(100, 1.05)), sweep(measured(100, 1.05)), pass, pass, ""},
		"a little slower":           {sweep(steady), sweep(measured(106, 1.01)), pass, pass, ""},
		"too near the bound":        {sweep(steady), sweep(measured(109, 1.01)), pass, cannotTell, "10.5%"},
		"slower":                    {sweep(steady), sweep(measured(130, 1.01)), fail, fail, ""},
		"threefold in more noise":   {sweep(steady), sweep(measured(300, 4)), pass, cannotTell, "noise"},
		"a noisy baseline":          {sweep(measured(100, 1.3)), sweep(steady), pass, cannotTell, "noise"},
		"noisy but far faster":      {sweep(steady), sweep(measured(50, 1.5)), pass, pass, ""},
		"a setting has gone":        {sweep(steady, other), sweep(steady), pass, cannotTell, "2 channels"},
		"a setting is new":          {sweep(steady), sweep(steady, other), pass, pass, ""},
		"a new setting is wrong":    {sweep(steady), sweep(steady, measured(100, 1.01, second, wrong)), pass, fail, ""},
		"all settings have gone":    {sweep(steady), sweep(other), badInput, cannotTell, "--channels 1"},
		"slower and one has gone":   {sweep(steady, other), sweep(measured(130, 1.01)), fail, fail, "2 channels"},
		"another device":            {sweep(steady), sweep(measured(100, 1.01, on("GPU 0 (B)"))), pass, cannotTell, "devices"},
		"slower on another device":  {sweep(steady), sweep(measured(130, 1.01, on("GPU 0 (B)"))), fail, cannotTell, "devices"},
		"wrong on another device":   {sweep(steady), sweep(measured(100, 1.01, on("GPU 0 (B)"), wrong)), fail, fail, "devices"},
		"another card of the kind":  {sweep(steady), sweep(measured(100, 1.01, on("GPU 3 (A)"))), pass, pass, ""},
		"another clock":             {sweep(steady), otherClock, pass, cannotTell, "clocks"},
		"another way":               {run(9, "tcp"), run(9, "shm"), pass, cannotTell, "tcp, then shm"},
		"ways not recorded":         {sweep(measured(100, 1.01, func(m *bench.Measurement) { m.PeerWays = nil })), sweep(steady), pass, pass, ""},
		"one round":                 {run(9, "shm"), run(1, "shm"), pass, cannotTell, "one timing"},
		"a wrong baseline":          {sweep(measured(100, 1.01, wrong)), sweep(steady), badInput, badInput, ""},
	} {
		t.Run(name, func(t *testing.T) {
			status, report := verdict(t, c.old, c.now, Rules{ThresholdPercent: 10})
			assert.Equal(t, c.lenient, status)
			assert.Empty(t, report.Doubts)
			status, report = verdict(t, c.old, c.now, Rules{ThresholdPercent: 10, Strict: true})
			assert.Equal(t, c.strict, status, "strict")
			if c.doubt == "" {
				assert.Empty(t, report.Doubts)
			} else if assert.Len(t, report.Doubts, 1) {
				assert.Contains(t, report.Doubts[0], c.doubt)
			}
		})
	}
}

func TestP99AndMemoryCountOnlyWithTheirBounds(t *testing.T) {
	tail := func(p99 float64, interval stats.Interval) func(*bench.Measurement) {
		return func(m *bench.Measurement) { m.Round.P99, m.TailCI95 = p99, interval }
	}
	bytes := func(n int) func(*bench.Measurement) { return func(m *bench.Measurement) { m.RegisteredBytes = n } }
	for name, c := range map[string]struct {
		change          func(*bench.Measurement)
		lenient, strict int
	}{
		"p99 within":              {tail(280, around(280, 1.02)), pass, pass},
		"p99 beyond":              {tail(400, around(400, 1.02)), fail, fail},
		"p99 beyond, open above":  {tail(400, stats.Interval{390, 4000}), fail, fail},
		"p99 beyond, open below":  {tail(400, stats.Interval{150, 410}), pass, cannotTell},
		"p99 equal, open above":   {tail(200, stats.Interval{195, 900}), pass, cannotTell},
		"p99 equal, no interval":  {tail(200, stats.Interval{}), pass, cannotTell},
		"p99 beyond, no interval": {tail(400, stats.Interval{}), fail, cannotTell},
		"no p99":                  {tail(0, stats.Interval{}), badInput, badInput},
		"memory at the bound":     {bytes(1100), pass, pass},
		"memory beyond":           {bytes(1101), fail, fail},
		"less memory":             {bytes(10), pass, pass},
		"no memory":               {bytes(0), badInput, badInput},
	} {
		old, now := sweep(measured(100, 1.01)), sweep(measured(100, 1.01, c.change))
		status, _ := verdict(t, old, now, Rules{ThresholdPercent: 10, Strict: true})
		assert.Equal(t, pass, status, name)
		status, _ = verdict(t, old, now, Rules{10, new(50.0), new(10.0), false})
		assert.Equal(t, c.lenient, status, name)
		status, _ = verdict(t, old, now, Rules{10, new(50.0), new(10.0), true})
		assert.Equal(t, c.strict, status, "%s, strict", name)
	}
}

func TestSlowdownsBeyondTheBoundRarelyPassWhateverTheNoise(t *testing.T) {
	const experiments = 1000
	random := rand.New(rand.NewPCG(1, 2))
	for _, noise := range []float64{0.01, 0.1, 1} {
		sample := func(truth float64) *result {
			trials := make(stats.Trials, 5)
			for i := range trials {
				luck := noise * random.NormFloat64()
				for range 9 {
					trials[i] = append(trials[i], truth*math.Exp(luck+noise*random.NormFloat64()))
				}
			}
			r := &result{Setting: Setting{Layer: &Layer{}}, verified: true}
			r.p50, _ = estimates(trials.Summary(), trials.Interval(), stats.Interval{})
			return r
		}
		var missed, falseAlarms int
		for range experiments {
			slower, equal := Report{Rules: Rules{ThresholdPercent: 10, Strict: true}}, Report{Rules: Rules{ThresholdPercent: 10, Strict: true}}
			if slower.judge(sample(100), sample(110.1)); slower.Err() == nil {
				missed++
			}
			equal.judge(sample(100), sample(100))
			falseAlarms += equal.Regressions
		}
		assert.LessOrEqual(t, missed, experiments/40, "noise %g", noise)
		assert.LessOrEqual(t, falseAlarms, experiments/100, "noise %g", noise)
	}
}

func TestTransfersAreComparedBySizeOnTheirMedianBatch(t *testing.T) {
	report := func(op string, medians ...float64) transfer.Report {
		r := transfer.Report{Header: bench.NewHeader("transfer"), Op: op, Way: "shm"}
		for i, p50 := range medians {
			r.Results = append(r.Results, transfer.Result{
				Outcome: bench.OutcomeOf(""), BlockBytes: 4096, Batch: 1 + i, Pace: stats.Summary{P50: p50}, CI95: around(p50, 1.01),
			})
		}
		return r
	}
	strict, old := Rules{ThresholdPercent: 10, Strict: true}, report("write", 10, 40)
	old.Results[1].Pace, old.Way = stats.Summary{}, "" // as in a report from before those fields
	status, got := verdict(t, old, report("write", 10, 60), strict)
	require.Equal(t, fail, status)
	assert.Equal(t, []string{Noise, Slower}, []string{got.Changes[0].Finding, got.Changes[1].Finding})
	assert.InDelta(t, 50, got.Changes[1].Percent, 1e-9)

	status, got = verdict(t, old, report("write", 10), strict)
	assert.Equal(t, cannotTell, status)
	assert.Equal(t, []Setting{{Blocks: &Blocks{4096, 2}}}, got.Missing)
	status, _ = verdict(t, old, report("read", 10, 40), Rules{})
	assert.Equal(t, badInput, status)
	status, _ = verdict(t, old, old, Rules{MemoryPercent: new(0.0)})
	assert.Equal(t, badInput, status)
}

// A field that is added to a workload or a platform must be in Measurement.Identity, or be excused here.
func TestEveryFieldOfTheWorkloadKeepsResultsApart(t *testing.T) {
	excused := []string{"Seed", "Ways", "DeviceName"}
	excused = append(excused, "Routing", "Layers", "Placement", "MaxLocalExperts") // their digests count
	for _, part := range []reflect.Type{reflect.TypeFor[bench.Workload](), reflect.TypeFor[bench.Platform]()} {
		for _, field := range reflect.VisibleFields(part) {
			if field.Anonymous || !field.IsExported() || field.Tag.Get("json") == "-" || slices.Contains(excused, field.Name) {
				continue
			}
			var plain, changed bench.Measurement
			switch value := reflect.ValueOf(&changed).Elem().FieldByName(field.Name); value.Kind() {
			case reflect.Bool:
				value.SetBool(true)
			case reflect.String:
				value.SetString("other")
			case reflect.Slice:
				value.Set(reflect.MakeSlice(field.Type, 1, 1))
			default:
				value.Set(reflect.ValueOf(7).Convert(field.Type))
			}
			assert.NotEqual(t, plain.Identity(), changed.Identity(), field.Name)
		}
	}
}
