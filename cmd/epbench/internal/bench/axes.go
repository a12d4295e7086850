package bench

import (
	"cmp"
	"fmt"
	"slices"
)

// Axes lists the values that a sweep tries, in every combination. An empty list leaves its field of a Point zero.
type Axes struct {
	Tokens                        []int
	DTypes, CombineDTypes         []string
	Transports, IDTypes, Combines []string
	Workers, Channels             []int
}

// Point is one combination. Tokens, DType and CombineDType make the work; the rest are ways to do it.
type Point struct {
	Tokens       int    `json:"tokens"`
	DType        string `json:"dtype"`
	CombineDType string `json:"combine_dtype"`
	Transport    string `json:"transport"`
	IDType       string `json:"topk_dtype"`
	Combine      string `json:"combine"`
	Workers      int    `json:"workers"`
	Channels     int    `json:"channels"`
}

// Point returns the measurement's place in a sweep.
func (m *Measurement) Point() Point {
	return Point{m.Tokens, m.DType, cmp.Or(m.CombineDType, "bf16"), m.Transport, m.IDType, m.Combine, m.Workers, m.Channels}
}

func cross[T comparable](points []Point, values []T, field func(*Point) *T) (crossed []Point) {
	if len(values) == 0 {
		return points
	}
	for _, p := range points {
		for i, value := range values {
			if *field(&p) = value; !slices.Contains(values[:i], value) {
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
	points = cross(points, a.CombineDTypes, func(p *Point) *string { return &p.CombineDType })
	points = cross(points, a.Transports, func(p *Point) *string { return &p.Transport })
	points = cross(points, a.IDTypes, func(p *Point) *string { return &p.IDType })
	points = cross(points, a.Combines, func(p *Point) *string { return &p.Combine })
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
func (a Axes) Work(p Point) string {
	work := Count(p.Tokens, "token") + " in " + p.DType
	if len(a.CombineDTypes) > 1 {
		work += " with outputs in " + p.CombineDType
	}
	return work
}

// Name names the point among others that do its work, leaving out what does not vary on the axes.
func (a Axes) Name(p Point) string {
	name := Count(p.Workers, "worker") + " × " + Count(p.Channels, "channel")
	if len(a.Transports) > 1 {
		name += " on " + p.Transport
	}
	if len(a.IDTypes) > 1 {
		name += " with " + p.IDType + " ids"
	}
	if len(a.Combines) > 1 {
		name += ", " + p.Combine + " combine"
	}
	return name
}
