// Package diff compares two saved reports of epbench, and says whether the newer one has got worse.
package diff

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// Rules say what growth is tolerated. A nil bound is not checked.
type Rules struct {
	ThresholdPercent float64  `json:"threshold_percent"` // of the median
	P99Percent       *float64 `json:"p99_threshold_percent,omitempty"`
	MemoryPercent    *float64 `json:"memory_threshold_percent,omitempty"`
	// Strict passes only what is shown to be within the bounds, and not all that is not shown to be beyond them.
	Strict bool `json:"strict"`
}

// Change is one setting in two reports.
type Change struct {
	Setting
	Comparison             // of the medians
	P99        *Comparison `json:"p99,omitempty"`
	Memory     *Growth     `json:"memory,omitempty"`
}

func (c *Change) regressed() bool {
	return c.Finding == Slower || c.Finding == Wrong || c.P99 != nil && c.P99.Finding == Slower || c.Memory != nil && c.Memory.Finding == Larger
}

// Report is the result of Compare.
type Report struct {
	bench.Header
	Rules
	Changes []Change `json:"results"`
	// Missing are the settings that only the old report has.
	Missing     []Setting `json:"missing"`
	Regressions int       `json:"regressions"` // settings that are Slower, Larger or Wrong
	// Doubts are the reasons why strict rules cannot tell.
	Doubts []string `json:"doubts"`
	Notes  []string `json:"notes"`
}

// ErrCannotTell is neither a pass nor a failure.
var ErrCannotTell = errors.New("cannot tell")

// Err returns nil for a pass. A regression counts for more than doubts about other settings.
func (r *Report) Err() error {
	switch {
	case r.Regressions > 0:
		bounds := fmt.Sprintf("slower by more than the noise and %g%%", r.ThresholdPercent)
		if r.P99Percent != nil {
			bounds += fmt.Sprintf(" (%g%% at p99)", *r.P99Percent)
		}
		if r.MemoryPercent != nil {
			bounds += fmt.Sprintf(", or larger by more than %g%%", *r.MemoryPercent)
		}
		return fmt.Errorf("%d of %s got wrong, or %s", r.Regressions, bench.Count(max(len(r.Changes), r.Regressions), "setting"), bounds)
	case len(r.Doubts) > 1:
		return fmt.Errorf("%w, for the %d reasons above", ErrCannotTell, len(r.Doubts))
	case len(r.Doubts) == 1:
		return fmt.Errorf("%w, for the reason above", ErrCannotTell)
	}
	return nil
}

// Compare judges the settings that two reports of one subcommand share. All errors are bad input: see the
// report's Err for the verdict.
func Compare(oldPath, newPath string, rules Rules) (Report, error) {
	r := Report{Header: bench.NewHeader("diff"), Rules: rules, Changes: []Change{}, Missing: []Setting{}, Doubts: []string{}, Notes: []string{}}
	var reports [2]saved
	for i, path := range []string{oldPath, newPath} {
		var err error
		if reports[i], err = load(path); err == nil {
			err = reports[i].supports(rules)
		}
		if err != nil {
			return r, usage.Errorf("%s: %w", path, err)
		}
	}
	before, after := reports[0], reports[1]
	if before.kind != after.kind {
		return r, usage.Errorf("%s is a report of %s but %s is one of %s", oldPath, before.kind, newPath, after.kind)
	}

	for _, now := range after.results {
		switch old := before.find(&now); {
		case old != nil && !old.verified:
			return r, usage.Errorf("%s: its results were wrong, so its times are no baseline", oldPath)
		case old != nil:
			r.judge(old, &now)
		case r.Strict && !now.verified:
			r.Regressions++
			r.note("%s has a wrong result at %s", newPath, now.name())
		}
	}
	return r, r.accountForUnpaired(before, after)
}

// accountForUnpaired reports the settings that only one report has. One that is new has no baseline to fall behind.
func (r *Report) accountForUnpaired(before, after saved) error {
	for _, old := range before.results {
		if after.find(&old) == nil {
			r.Missing = append(r.Missing, old.Setting)
		}
	}
	if len(r.Changes) == 0 {
		ours, theirs := before.results[0].identity, after.results[0].identity
		i := 0
		for ours[i] == theirs[i] {
			i++
		}
		err := usage.Errorf("the reports have no setting in common: %s has %s %s but %s has %s",
			before.path, ours[i].Name, ours[i].Value, after.path, theirs[i].Value)
		if !r.Strict {
			return err
		}
		r.doubt("%v", err)
		return nil
	}
	if r.Strict {
		for _, s := range r.Missing {
			r.doubt("%s lacks the setting of %s", after.path, s.name())
		}
	} else if len(r.Missing) > 0 {
		r.note("%s has %s that the other lacks", before.path, bench.Count(len(r.Missing), "setting"))
	}
	if added := len(after.results) - len(r.Changes); added > 0 {
		r.note("%s has %s that the other lacks", after.path, bench.Count(added, "setting"))
	}
	return nil
}

func (r *Report) judge(old, now *result) {
	c := Change{Setting: now.Setting, Comparison: compareTimes(old.p50, now.p50, r.ThresholdPercent)}
	if r.P99Percent != nil {
		c.P99 = new(compareTimes(old.p99, now.p99, *r.P99Percent))
	}
	if r.MemoryPercent != nil {
		c.Memory = compareBytes(old.registeredBytes, now.registeredBytes, *r.MemoryPercent)
	}

	// In each of these cases a finding on the times, good or bad, may be chance or the machine's doing.
	if unlike := unlikeness(old, now); unlike != "" {
		r.distrust(unlike, &c.Comparison, c.P99)
	}
	if old.p50.noiseUnknown || now.p50.noiseUnknown {
		r.distrust("one timing says nothing of noise: make both reports with more --iters", &c.Comparison)
	}
	if c.P99 != nil && (old.p99.noiseUnknown || now.p99.noiseUnknown) {
		r.distrust(fmt.Sprintf("the noise of p99 is unknown: make both reports anew, with %d timings of each setting or more (--iters × --repeats)",
			stats.TailSamples), c.P99)
	}
	if r.Strict && (old.oneStart || now.oneStart) {
		r.note("one start of the ranks shows only the noise within it: a sweep, or a transfer with --repeats, is the steadier gate")
	}
	if !now.verified {
		c.Finding = Wrong
	}
	r.weighNoise(&c.Comparison, "the median", now.Setting, r.ThresholdPercent)
	if c.P99 != nil {
		r.weighNoise(c.P99, "p99", now.Setting, *r.P99Percent)
	}
	if r.Changes = append(r.Changes, c); c.regressed() {
		r.Regressions++
	}
}

// distrust withdraws findings under strict rules, and otherwise leaves a note.
func (r *Report) distrust(why string, comparisons ...*Comparison) {
	if !r.Strict {
		r.note("%s", why)
		return
	}
	r.doubt("%s", why)
	for _, c := range comparisons {
		if c != nil {
			c.Finding = Unclear
		}
	}
}

// weighNoise looks again at a time that is not shown to be too slow.
func (r *Report) weighNoise(c *Comparison, figure string, of Setting, thresholdPercent float64) {
	switch {
	case c.Finding == Slower || c.Finding == Wrong || c.Finding == Unclear:
	case r.Strict && c.WorstPercent > thresholdPercent:
		c.Finding = Unclear
		r.doubt("at %s, the noise allows %s to have grown by %.1f%%, which is above %g%%: narrow the intervals with more --iters or --repeats",
			of.name(), figure, c.WorstPercent, thresholdPercent)
	case c.Percent > thresholdPercent:
		r.note("a slowdown of %.1f%% passes only because the reports are so noisy: make them with more --iters or --repeats, and gate with --strict", c.Percent)
	}
}

var gpuOrdinal = regexp.MustCompile(`^GPU \d+ `)

// unlikeness says how two results with equal settings were measured differently, if they were.
func unlikeness(old, now *result) string {
	switch {
	case gpuOrdinal.ReplaceAllString(old.deviceName, "") != gpuOrdinal.ReplaceAllString(now.deviceName, ""):
		return fmt.Sprintf("the devices differ: %s, then %s", old.deviceName, now.deviceName)
	case old.clock != now.clock:
		return fmt.Sprintf("the clocks differ: %s, then %s", old.clock, now.clock)
	case old.ways != nil && now.ways != nil && !slices.Equal(old.ways, now.ways):
		return fmt.Sprintf("the ways to the peers differ: %s, then %s", strings.Join(old.ways, " and "), strings.Join(now.ways, " and "))
	}
	return ""
}

func (r *Report) note(format string, args ...any)  { addOnce(&r.Notes, fmt.Sprintf(format, args...)) }
func (r *Report) doubt(format string, args ...any) { addOnce(&r.Doubts, fmt.Sprintf(format, args...)) }

func addOnce(lines *[]string, line string) {
	if !slices.Contains(*lines, line) {
		*lines = append(*lines, line)
	}
}
