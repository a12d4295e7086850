package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/internal/hostmem"
)

// SweepReport is the result of Sweep.
type SweepReport struct {
	Header
	Outcome
	Ranks      int    `json:"ranks"`
	Device     string `json:"device"`
	DeviceName string `json:"device_name"`
	Clock      string `json:"clock"`
	Iters      int    `json:"iters"`   // in each repeat
	Repeats    int    `json:"repeats"` // that were made

	PrecisionPercent float64      `json:"precision_percent,omitempty"` // that was asked for
	EndedBy          stats.Ending `json:"ended_by"`

	Results  []Measurement   `json:"results"`
	Verdicts []stats.Verdict `json:"verdicts"` // for each piece of work, among the settings that were verified
	Notes    []string        `json:"notes"`
}

// Sweep runs the spec at every point of the axes, interleaved and repeated until the goal ends it. Each repeat is
// a whole Run, with ranks and connections of its own, so the intervals cover what varies from one start to the next.
// Ranks other than 0 get only the Outcome.
func Sweep(ctx context.Context, setup harness.Setup, spec RunSpec, axes Axes, goal stats.Goal, onProgress harness.ProgressFunc) (SweepReport, error) {
	points := axes.Points()
	spec.Context = []harness.Setting{
		harness.Flag("--repeats", goal.Repeats), harness.Flag("--precision", goal.PrecisionPercent), harness.Flag("the sweep's lists", axes),
	}
	at := func(p Point) (harness.Setup, RunSpec) {
		setup, spec := setup, spec
		setup.Transport, setup.Workers, setup.Channels = p.Transport, p.Workers, p.Channels
		spec.Tokens, spec.DType, spec.IDType, spec.Combine, spec.CombineDType = p.Tokens, p.DType, p.IDType, p.Combine, p.CombineDType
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
	if err := checkGoal(goal, len(points)*spec.Iters); err != nil {
		return SweepReport{}, err
	}

	runs, wrong, trials := make([]RunReport, len(points)), make([]string, len(points)), make([]stats.Trials, len(points))
	done := 0
	trial := func(i int) (samples []float64, err error) {
		if onProgress != nil {
			onProgress(done, len(points)*max(goal.Repeats, len(trials[i])+1))
		}
		done++
		setup.Epoch++
		setup, spec := at(points[i])
		if runs[i], err = Run(ctx, setup, spec, nil); err != nil {
			return nil, fmt.Errorf("%s, %s: %w", axes.Work(points[i]), axes.Name(points[i]), err)
		}
		wrong[i] = cmp.Or(wrong[i], runs[i].Wrong)
		return runs[i].Samples, nil
	}
	report := SweepReport{Header: NewHeader("sweep")}
	for start := time.Now(); report.EndedBy == ""; {
		err := stats.Pass(trials, goal.Repeats, trial)
		if err != nil {
			return report, err
		}
		if goal.PrecisionPercent == 0 || setup.Reports() {
			report.EndedBy = goal.Ending(trials, time.Since(start))
		}
		if goal.PrecisionPercent > 0 && setup.Store != "" {
			setup.Epoch++
			setup, _ := at(points[0])
			if report.EndedBy, err = endingJob.Do(ctx, setup, report.EndedBy, nil); err != nil {
				return report, err
			}
		}
	}
	if report.Outcome = OutcomeOf(cmp.Or(wrong...)); !setup.Reports() {
		return report, nil
	}

	first := &runs[0]
	report.Ranks, report.Device, report.DeviceName, report.Clock = first.Ranks, first.Device, first.DeviceName, first.Clock
	report.Iters, report.Repeats, report.PrecisionPercent = spec.Iters, len(trials[0]), goal.PrecisionPercent
	for i, run := range runs {
		m := run.Measurement
		m.Outcome, m.PeerWays = OutcomeOf(wrong[i]), WaysOf(run.Peers)
		m.setTimes(trials[i])
		report.Results = append(report.Results, m)
	}
	report.Verdicts, report.Notes = judge(axes, report.Results), gatherNotes(axes, report.Results)
	if goal.PrecisionPercent > 0 && report.EndedBy != stats.ByPrecision {
		report.Notes = append(report.Notes, report.shortfall(axes, goal))
	}
	return report, nil
}

// endingJob tells the ranks of a store whether the sweep has ended, since only rank 0 has the times.
var endingJob = harness.NewJob("sweep-ending", func(ctx context.Context, r *harness.Rank, ours stats.Ending) (stats.Ending, error) {
	all, err := harness.Share(ctx, r, ours)
	return cmp.Or(all...), err
})

func checkGoal(goal stats.Goal, samplesInPass int) error {
	switch {
	case goal.Repeats < 2:
		return usage.Errorf("--repeats is %d, but it takes 2 at least to know the noise", goal.Repeats)
	case goal.Repeats > stats.MaxRepeats:
		return usage.Errorf("--repeats is %d, outside 2..%d: raise --iters instead", goal.Repeats, stats.MaxRepeats)
	case goal.PrecisionPercent > 0 && goal.TimeLimit <= 0:
		return usage.Errorf("--time-limit is %v but must be positive", goal.TimeLimit)
	}
	const bytesPerSample = 24 // as it came, joined with the others, and sorted
	if err := hostmem.Check(bytesPerSample * samplesInPass * goal.Repeats); err != nil {
		return usage.Errorf("keeping the times of every round %v: lower --repeats or --iters", err)
	}
	return nil
}

// shortfall says what ended a sweep before it had its precision, and how far from it that was.
func (r *SweepReport) shortfall(axes Axes, goal stats.Goal) string {
	widest := slices.MaxFunc(r.Results, func(a, b Measurement) int { return cmp.Compare(a.CI95.Spread(), b.CI95.Spread()) })
	cause, remedy := fmt.Sprintf("the time limit of %v", goal.TimeLimit), "--time-limit or --iters"
	if r.EndedBy == stats.ByRepeats {
		cause, remedy = "the bound on repeats", "--iters"
	}
	return fmt.Sprintf("%s ended the sweep after %d repeats, short of --precision %g%%: the widest interval is ±%.1f%% (%s, %s); raise %s, or use a quieter machine",
		cause, r.Repeats, goal.PrecisionPercent, widest.CI95.Percent(), axes.Work(widest.Point()), axes.Name(widest.Point()), remedy)
}

func judge(axes Axes, results []Measurement) []stats.Verdict {
	var works []string
	contenders := map[string][]stats.Contender{}
	for _, m := range results {
		if !m.Verified {
			continue
		}
		work := axes.Work(m.Point())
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
