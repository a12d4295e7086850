package stats

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Trials is one setting's samples, repeat by repeat.
type Trials [][]float64

// Summary describes the samples of all repeats.
func (t Trials) Summary() Summary { return Summarize(slices.Concat(t...)) }

// Interval is MedianInterval with the repeats as batches.
func (t Trials) Interval() Interval { return MedianInterval(t) }

// Interleave runs a trial of every setting before it repeats any, so that a machine that drifts treats them
// alike. Each pass starts at another setting and every other one goes backwards, so that none keeps its place
// or its predecessor. The order is the same in every process. It stops at the first error.
func Interleave(settings, repeats int, trial func(setting int) (samples []float64, err error)) ([]Trials, error) {
	all := make([]Trials, settings)
	for repeat := range repeats {
		for turn := range settings {
			if repeat%2 == 1 {
				turn = settings - turn
			}
			setting := (repeat*settings/repeats + turn) % settings
			samples, err := trial(setting)
			if err != nil {
				return nil, err
			}
			all[setting] = append(all[setting], samples)
		}
	}
	return all, nil
}

// Contender is one setting's time for a given piece of work.
type Contender struct {
	Name     string
	P50      float64
	Interval Interval
}

// Verdict says which settings are fastest at one piece of work.
type Verdict struct {
	Work string `json:"work"`
	Best string `json:"best"`
	// Tied are those whose intervals overlap the best's, and Slower the rest. Both start with the fastest.
	Tied   []string `json:"tied"`
	Slower []string `json:"slower"`
	Text   string   `json:"text"`
}

// Judge compares contenders, of which there must be one at least, whose times are in µs.
func Judge(work string, contenders []Contender) Verdict {
	ranked := slices.SortedStableFunc(slices.Values(contenders), func(a, b Contender) int { return cmp.Compare(a.P50, b.P50) })
	best := ranked[0]
	v := Verdict{Work: work, Best: best.Name, Tied: []string{}, Slower: []string{}}
	var gaps []float64
	for _, c := range ranked[1:] {
		if c.Interval.Overlaps(best.Interval) {
			v.Tied = append(v.Tied, c.Name)
		} else {
			v.Slower, gaps = append(v.Slower, c.Name), append(gaps, 100*(c.P50/max(best.P50, resolution)-1))
		}
	}

	v.Text = fmt.Sprintf("At %s, the best setting is %s (%.1f µs).", work, best.Name, best.P50)
	switch {
	case len(ranked) == 1:
		v.Text = fmt.Sprintf("At %s, the only setting is %s (%.1f µs).", work, best.Name, best.P50)
	case len(v.Slower) == 0:
		v.Text += " No other can be told from it: more repeats, or a quieter machine, may separate them."
	case len(v.Tied) == 0:
		v.Text += fmt.Sprintf(" Every other is slower, by %.0f%% or more.", gaps[0])
	default:
		v.Text += fmt.Sprintf(" These can't be told from it: %s. The rest are slower, by %.0f%% or more.", strings.Join(v.Tied, "; "), gaps[0])
	}
	return v
}
