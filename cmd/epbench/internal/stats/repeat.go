package stats

import (
	"slices"
	"time"
)

// Trials is one setting's samples, repeat by repeat.
type Trials [][]float64

// Summary describes the samples of all repeats.
func (t Trials) Summary() Summary { return Summarize(slices.Concat(t...)) }

// Interval is MedianInterval with the repeats as batches.
func (t Trials) Interval() Interval { return MedianInterval(t) }

// Trial runs a setting once.
type Trial func(setting int) (samples []float64, err error)

// Interleave runs a trial of every setting before it repeats any, so that a machine that drifts treats them
// alike. Each pass starts at another setting and every other one goes backwards, so that none keeps its place
// or its predecessor. The order is the same in every process. It stops at the first error.
func Interleave(settings, repeats int, trial Trial) ([]Trials, error) {
	all := make([]Trials, settings)
	for range repeats {
		if err := Pass(all, repeats, trial); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// Pass adds one pass of Interleave to the trials. There may be more passes than the repeats that were planned.
func Pass(all []Trials, planned int, trial Trial) error {
	settings, repeat := len(all), len(all[0])
	for turn := range settings {
		if repeat%2 == 1 {
			turn = settings - turn
		}
		setting := (repeat*settings/planned + turn) % settings
		samples, err := trial(setting)
		if err != nil {
			return err
		}
		all[setting] = append(all[setting], samples)
	}
	return nil
}

// MaxRepeats bounds the passes of a Goal.
const MaxRepeats = 10_000

// Goal says how long passes go on.
type Goal struct {
	// Repeats is the number of passes. With a precision it is the fewest, since a few may agree by luck.
	Repeats int
	// PrecisionPercent, unless 0, is how far above its median every interval may reach.
	PrecisionPercent float64
	// TimeLimit goes with a precision. Two passes are made whatever it is.
	TimeLimit time.Duration
}

// Ending is why passes ended, and empty while they go on.
type Ending string

// The endings.
const (
	ByRepeats   Ending = "repeats"
	ByPrecision Ending = "precision"
	ByTimeLimit Ending = "time-limit"
)

// Ending judges the passes so far. The time is up when one more of their mean length would pass the limit.
func (g Goal) Ending(all []Trials, elapsed time.Duration) Ending {
	passes := len(all[0])
	switch {
	case g.PrecisionPercent == 0 && passes >= g.Repeats:
		return ByRepeats
	case g.PrecisionPercent == 0 || passes < 2:
		return ""
	}
	timeIsUp := elapsed+elapsed/time.Duration(passes) > g.TimeLimit
	narrow := !slices.ContainsFunc(all, func(t Trials) bool { return t.Interval().Percent() > g.PrecisionPercent })
	switch {
	case narrow && (passes >= g.Repeats || timeIsUp):
		return ByPrecision
	case timeIsUp:
		return ByTimeLimit
	case passes >= MaxRepeats:
		return ByRepeats
	}
	return ""
}
