package stats

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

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

	v.Text = fmt.Sprintf("At %s, the best setting is %s (%s µs).", work, best.Name, Figure(best.P50))
	switch {
	case len(ranked) == 1:
		v.Text = fmt.Sprintf("At %s, the only setting is %s (%s µs).", work, best.Name, Figure(best.P50))
	case len(v.Slower) == 0:
		v.Text += " No other can be told from it: more repeats, or a quieter machine, may separate them."
	case len(v.Tied) == 0:
		v.Text += fmt.Sprintf(" Every other is slower, by %.0f%% or more.", gaps[0])
	default:
		v.Text += fmt.Sprintf(" These can't be told from it: %s. The rest are slower, by %.0f%% or more.", strings.Join(v.Tied, "; "), gaps[0])
	}
	return v
}
