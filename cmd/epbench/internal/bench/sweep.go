package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Axes lists the values that a sweep tries, in every combination.
type Axes struct {
	Tokens                      []int
	DTypes, Transports, IDTypes []string
	Workers, Channels           []int
}

// Point is one combination. Tokens and DType make the work; the rest are ways to do it.
type Point struct {
	Tokens    int    `json:"tokens"`
	DType     string `json:"dtype"`
	Transport string `json:"transport"`
	IDType    string `json:"topk_dtype"`
	Workers   int    `json:"workers"`
	Channels  int    `json:"channels"`
}

func cross[T any](points []Point, values []T, field func(*Point) *T) (crossed []Point) {
	for _, p := range points {
		for i, value := range values {
			if *field(&p) = value; !slices.ContainsFunc(values[:i], func(v T) bool { return any(v) == any(value) }) {
				crossed = append(crossed, p)
			}
		}
	}
	return crossed
}

// Points returns the combinations, each once, with the last axis varying fastest.
func (a Axes) Points() []Point {
	points := cross([]Point{{}}, a.Tokens, func(p *Point) *int { return &p.Tokens })
	points = cross(points, a.DTypes, func(p *Point) *string { return &p.DType })
	points = cross(points, a.Transports, func(p *Point) *string { return &p.Transport })
	points = cross(points, a.IDTypes, func(p *Point) *string { return &p.IDType })
	points = cross(points, a.Workers, func(p *Point) *int { return &p.Workers })
	return cross(points, a.Channels, func(p *Point) *int { return &p.Channels })
}

// Count writes a number with its noun: "1 worker", "2 workers".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Work names the point's work.
func (p Point) Work() string { return Count(p.Tokens, "token") + " in " + p.DType }

// Name names the point among others that do its work, leaving out what does not vary on the axes.
func (a Axes) Name(p Point) string {
	name := Count(p.Workers, "worker") + " × " + Count(p.Channels, "channel")
	if len(a.Transports) > 1 {
		name += " on " + p.Transport
	}
	if len(a.IDTypes) > 1 {
		name += " with " + p.IDType + " ids"
	}
	return name
}

// SweepReport is the result of Sweep.
type SweepReport struct {
	Header
	Outcome
	Ranks      int    `json:"ranks"`
	Device     string `json:"device"`
	DeviceName string `json:"device_name"`
	Clock      string `json:"clock"`
	Iters      int    `json:"iters"` // in each repeat
	Repeats    int    `json:"repeats"`

	Results  []Measurement   `json:"results"`
	Verdicts []stats.Verdict `json:"verdicts"` // for each piece of work, among the settings that were verified
	Notes    []string        `json:"notes"`
}

// Point returns the measurement's place in a sweep.
func (m *Measurement) Point() Point {
	return Point{m.Tokens, m.DType, m.Transport, m.IDType, m.Workers, m.Channels}
}

// Sweep runs the spec at every point of the axes, interleaved and repeated. Each repeat is a whole Run, with
// ranks and connections of its own, so the intervals cover what varies from one start to the next.
// Ranks other than 0 get only the Outcome.
func Sweep(ctx context.Context, setup harness.Setup, spec RunSpec, axes Axes, repeats int, onProgress harness.ProgressFunc) (SweepReport, error) {
	if repeats < 2 {
		return SweepReport{}, usage.Errorf("--repeats is %d, but it takes 2 at least to know the noise", repeats)
	}
	points := axes.Points()
	spec.Context = []harness.Setting{harness.Flag("--repeats", repeats), harness.Flag("the sweep's lists", axes)}
	at := func(p Point) (harness.Setup, RunSpec) {
		setup, spec := setup, spec
		setup.Transport, setup.Workers, setup.Channels = p.Transport, p.Workers, p.Channels
		spec.Tokens, spec.DType, spec.IDType = p.Tokens, p.DType, p.IDType
		return setup, spec
	}
	for _, p := range points {
		setup, spec := at(p)
		if err := setup.Check(); err != nil {
			return SweepReport{}, err
		}
		if err := spec.Check(setup); err != nil {
			return SweepReport{}, err
		}
	}

	runs, wrong := make([]RunReport, len(points)), make([]string, len(points))
	trials, err := stats.Interleave(len(points), repeats, func(i int) (samples []float64, err error) {
		if onProgress != nil {
			onProgress(setup.Epoch, len(points)*repeats)
		}
		setup.Epoch++
		setup, spec := at(points[i])
		if runs[i], err = Run(ctx, setup, spec, nil); err != nil {
			return nil, fmt.Errorf("%s, %s: %w", points[i].Work(), axes.Name(points[i]), err)
		}
		wrong[i] = cmp.Or(wrong[i], runs[i].Wrong)
		return runs[i].Samples, nil
	})
	report := SweepReport{Header: NewHeader("sweep"), Outcome: OutcomeOf(cmp.Or(wrong...))}
	if err != nil || !setup.Reports() {
		return report, err
	}

	first := &runs[0]
	report.Ranks, report.Device, report.DeviceName, report.Clock = first.Ranks, first.Device, first.DeviceName, first.Clock
	report.Iters, report.Repeats = spec.Iters, repeats
	for i, run := range runs {
		m := run.Measurement
		m.Outcome = OutcomeOf(wrong[i])
		m.setTimes(trials[i].Summary(), trials[i].Interval())
		report.Results = append(report.Results, m)
	}
	report.Verdicts, report.Notes = judge(axes, report.Results), gatherNotes(axes, report.Results)
	return report, nil
}

func judge(axes Axes, results []Measurement) []stats.Verdict {
	var works []string
	contenders := map[string][]stats.Contender{}
	for _, m := range results {
		if !m.Verified {
			continue
		}
		work := m.Point().Work()
		if contenders[work] == nil {
			works = append(works, work)
		}
		contenders[work] = append(contenders[work], stats.Contender{Name: axes.Name(m.Point()), P50: m.Round.P50, Interval: m.CI95})
	}
	verdicts := []stats.Verdict{}
	for _, work := range works {
		verdicts = append(verdicts, stats.Judge(work, contenders[work]))
	}
	return verdicts
}

// gatherNotes gives each of the results' notes once, with the settings that it is about unless that is all of them.
func gatherNotes(axes Axes, results []Measurement) []string {
	notes, about, all := []string{}, map[string][]string{}, map[string]bool{}
	for _, m := range results {
		name := axes.Name(m.Point())
		all[name] = true
		for _, note := range m.Notes {
			if about[note] == nil {
				notes = append(notes, note)
			}
			if !slices.Contains(about[note], name) {
				about[note] = append(about[note], name)
			}
		}
	}
	for i, note := range notes {
		if len(about[note]) < len(all) {
			notes[i] += " (" + strings.Join(about[note], "; ") + ")"
		}
	}
	return notes
}
