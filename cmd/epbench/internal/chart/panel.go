package chart

import (
	"image/color"
	"slices"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// Okabe and Ito's colours, which readers who are colour-blind can tell apart, and a shape for each.
var (
	colours = []color.RGBA{{0, 114, 178, 255}, {213, 94, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255}, {230, 159, 0, 255}, {86, 180, 233, 255}}
	shapes  = []draw.GlyphDrawer{draw.CircleGlyph{}, draw.BoxGlyph{}, draw.PyramidGlyph{}, draw.RingGlyph{}, draw.SquareGlyph{}}
)

const legendWidth = 2.8 * vg.Centimeter

// mark is a value and its interval, at its place on the horizontal axis.
type mark struct{ x, y, low, high float64 }

func (c *Chart) draw(from *panel, on draw.Canvas) error {
	var xs []int
	for _, l := range from.lines {
		for _, point := range l.points {
			xs = append(xs, point.X)
		}
	}
	xs = slices.Compact(slices.Sorted(slices.Values(xs)))
	medians, tails := make([][]mark, len(from.lines)), make([][]mark, len(from.lines))
	for i, l := range from.lines {
		// Lines are set a little apart, so that their intervals do not hide each other.
		shift := 0.35 * (float64(i) - float64(len(from.lines)-1)/2) / float64(len(from.lines))
		for _, p := range slices.SortedFunc(slices.Values(l.points), func(a, b Point) int { return a.X - b.X }) {
			x := float64(slices.Index(xs, p.X)) + shift
			medians[i], tails[i] = append(medians[i], mark{x, p.P50, p.Low, p.High}), append(tails[i], mark{x, p.P99, p.P99, p.P99})
		}
	}

	on.FillText(textStyle(12), vg.Point{X: on.Min.X, Y: on.Max.Y}, from.title)
	on = draw.Crop(on, 0, 0, 0, -1.5*lineHeight)
	halves := draw.Tiles{Rows: 1, Cols: 2, PadX: 2 * margin, PadRight: legendWidth}
	for i, half := range []struct {
		label string
		lines [][]mark
	}{{"median round with its 95% interval, in " + c.Unit, medians}, {"p99 round, in " + c.Unit, tails}} {
		p, err := c.plot(half.label, xs, half.lines)
		if err != nil {
			return err
		}
		p.Draw(halves.At(on, i, 0))
	}

	legend := plot.NewLegend()
	legend.Top, legend.Left, legend.Padding, legend.TextStyle.Font = true, true, 3, textStyle(10).Font
	for i, l := range from.lines {
		stroke, glyph := lineStyle(i)
		legend.Add(l.name, &plotter.Line{LineStyle: stroke}, &plotter.Scatter{GlyphStyle: glyph})
	}
	legend.Draw(draw.Crop(on, on.Size().X-legendWidth+margin, 0, 0, -lineHeight))
	return nil
}

func lineStyle(i int) (draw.LineStyle, draw.GlyphStyle) {
	colour := colours[i%len(colours)]
	return draw.LineStyle{Color: colour, Width: 1.5}, draw.GlyphStyle{Color: colour, Shape: shapes[i%len(shapes)], Radius: 3}
}

func (c *Chart) plot(label string, xs []int, lines [][]mark) (*plot.Plot, error) {
	p, grid, y := plot.New(), plotter.NewGrid(), fitAxis(slices.Concat(lines...))
	grid.Vertical.Color, grid.Horizontal.Color = nil, color.Gray{Y: 225}
	p.Add(grid)
	for i, marks := range lines {
		var points plotter.XYs
		for _, m := range marks {
			points = append(points, plotter.XY{X: m.x, Y: m.y})
		}
		curve, glyphs, err := plotter.NewLinePoints(points)
		if err != nil {
			return nil, err
		}
		curve.LineStyle, glyphs.GlyphStyle = lineStyle(i)
		p.Add(intervals{marks, curve.Color}, curve, glyphs)
	}

	var ticks plot.ConstantTicks
	for i, x := range xs {
		ticks = append(ticks, plot.Tick{Value: float64(i), Label: strconv.Itoa(x)})
	}
	p.X.Label.Text, p.X.Tick.Marker, p.X.Min, p.X.Max = c.XLabel, ticks, -0.3, float64(len(xs))-0.7
	p.Title.Text, p.Title.Padding = label, margin/2
	p.Y.Tick.Marker, p.Y.Min, p.Y.Max = y.ticks(), y.bottom, y.top
	if y.logarithmic() {
		p.Y.Scale, p.Title.Text = plot.LogScale{}, label+" (log scale)"
	}
	for _, style := range []*text.Style{&p.X.Label.TextStyle, &p.Title.TextStyle, &p.X.Tick.Label, &p.Y.Tick.Label} {
		style.Font = textStyle(10).Font
	}
	return p, nil
}

// intervals draws error bars. One that leaves the plot ends in an arrow.
type intervals struct {
	marks  []mark
	colour color.Color
}

func (bars intervals) Plot(on draw.Canvas, p *plot.Plot) {
	const half = 2.5 // of a cap's width
	toX, toY := p.Transforms(&on)
	stroke := draw.LineStyle{Color: bars.colour, Width: 1}
	for _, m := range bars.marks {
		if m.low == m.high {
			continue
		}
		x, low, high := toX(m.x), toY(max(m.low, p.Y.Min)), toY(min(m.high, p.Y.Max))
		var fromLow, fromHigh vg.Length // how far a cap's ends lie back from its tip
		if m.low < p.Y.Min {
			fromLow = 2 * half
		}
		if m.high > p.Y.Max {
			fromHigh = 2 * half
		}
		on.StrokeLines(stroke,
			[]vg.Point{{X: x, Y: low}, {X: x, Y: high}},
			[]vg.Point{{X: x - half, Y: low + fromLow}, {X: x, Y: low}, {X: x + half, Y: low + fromLow}},
			[]vg.Point{{X: x - half, Y: high - fromHigh}, {X: x, Y: high}, {X: x + half, Y: high - fromHigh}})
	}
}
