package diff

import "math"

// The findings of a Comparison.
const (
	Slower    = "slower"
	Faster    = "faster"
	Larger    = "larger"
	Smaller   = "smaller"
	Noise     = "within the noise"
	Tolerated = "within the threshold"
	Wrong     = "wrong result"
	Unclear   = "cannot tell" // only under strict rules
)

// estimate is a time, and the factors by which its 95% interval reaches below and above it.
type estimate struct {
	value, below, above float64
	noiseUnknown        bool
}

// Comparison is one time in two reports.
type Comparison struct {
	Old     float64 `json:"old_us"`
	New     float64 `json:"new_us"`
	Percent float64 `json:"change_percent"`
	// NoisePercent is the slowdown at which the two 95% intervals would just part.
	NoisePercent float64 `json:"noise_percent"`
	// WorstPercent is the high end of the change's own 95% interval.
	WorstPercent float64 `json:"worst_percent"`
	Finding      string  `json:"finding"`
}

func compareTimes(old, now estimate, thresholdPercent float64) Comparison {
	ratio, noise := now.value/old.value, old.above*now.below
	// The two reports' errors are independent, so their logarithms add in squares.
	worst := ratio * math.Exp(math.Hypot(math.Log(old.below), math.Log(now.above)))
	c := Comparison{Old: old.value, New: now.value, Percent: 100 * (ratio - 1), NoisePercent: 100 * (noise - 1), WorstPercent: 100 * (worst - 1)}
	switch {
	case ratio <= noise && 1/ratio <= old.below*now.above:
		c.Finding = Noise
	case c.Percent > thresholdPercent:
		c.Finding = Slower
	case -c.Percent > thresholdPercent:
		c.Finding = Faster
	default:
		c.Finding = Tolerated
	}
	return c
}

// Growth is the registered memory in two reports. It has no noise.
type Growth struct {
	Old     int     `json:"old_bytes"`
	New     int     `json:"new_bytes"`
	Percent float64 `json:"change_percent"`
	Finding string  `json:"finding"`
}

func compareBytes(old, now int, thresholdPercent float64) *Growth {
	g := &Growth{old, now, 100 * float64(now-old) / float64(old), Tolerated}
	switch {
	case g.Percent > thresholdPercent:
		g.Finding = Larger
	case -g.Percent > thresholdPercent:
		g.Finding = Smaller
	}
	return g
}
