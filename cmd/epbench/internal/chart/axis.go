package chart

import (
	"math"
	"strconv"

	"gonum.org/v1/plot"
)

// axis is the range of a vertical axis. A linear one starts at 0, and a logarithmic one above it.
type axis struct{ bottom, top float64 }

func (a axis) logarithmic() bool { return a.bottom > 0 }

// fitAxis returns an axis on which the values can be told apart. An interval gets room only up to half as much
// again as the largest value, and values that differ more than tenfold get a logarithmic axis.
func fitAxis(marks []mark) axis {
	least, most := math.Inf(1), 0.0
	for _, m := range marks {
		least, most = min(least, m.y), max(most, m.y)
	}
	top := most
	for _, m := range marks {
		top = max(top, min(m.high, 1.5*most))
	}
	switch {
	case most == 0:
		return axis{0, 1}
	case least > 0 && most > 10*least:
		return axis{least / 1.5, 1.2 * top}
	}
	return axis{0, 1.05 * top}
}

// ticks labels round numbers: three to eight multiples of 1, 2 or 5 times a power of ten, or on a logarithmic axis
// those numbers themselves.
func (a axis) ticks() (ticks plot.ConstantTicks) {
	add := func(value, step float64) {
		if a.bottom <= value && value <= a.top {
			ticks = append(ticks, plot.Tick{Value: value, Label: strconv.FormatFloat(value, 'f', decimals(step), 64)})
		}
	}
	if a.logarithmic() {
		for power := powerOfTen(a.bottom); power <= a.top; power *= 10 {
			if add(power, power); a.top < 1e4*a.bottom {
				add(2*power, power)
				add(5*power, power)
			}
		}
		return ticks
	}
	step := powerOfTen(a.top / 8)
	for _, factor := range []float64{2, 2.5, 2} {
		if a.top/step > 8 {
			step *= factor
		}
	}
	for i := range 9 {
		add(float64(i)*step, step)
	}
	return ticks
}

// powerOfTen returns the largest that is not above a value.
func powerOfTen(value float64) float64 { return math.Pow(10, math.Floor(math.Log10(value))) }

// decimals returns the places after the point that it takes to show a step.
func decimals(step float64) int { return max(0, -int(math.Floor(math.Log10(step)+1e-9))) }
