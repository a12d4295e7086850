// Package chart draws measurements and their intervals as SVG or PNG.
package chart

import (
	"bytes"
	"fmt"
	"image/color"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
	"gonum.org/v1/plot/vg/vgsvg"
)

// Chart is a grid of panels with the same axes. The zero value, given its labels, is ready for Add.
type Chart struct {
	XLabel, YLabel string
	panels         []*panel
}

type panel struct {
	title string
	lines []*line
}

type line struct {
	name   string
	points []Point
}

// Point is a value and its interval. The values of X are spaced evenly, whatever they are.
type Point struct {
	X            int
	Y, Low, High float64
}

// Add puts a point on a line of a panel. Panels and lines appear in the order in which they are first named.
func (c *Chart) Add(title, name string, point Point) {
	i := slices.IndexFunc(c.panels, func(p *panel) bool { return p.title == title })
	if i < 0 {
		i, c.panels = len(c.panels), append(c.panels, &panel{title: title})
	}
	p := c.panels[i]
	if i = slices.IndexFunc(p.lines, func(l *line) bool { return l.name == name }); i < 0 {
		i, p.lines = len(p.lines), append(p.lines, &line{name: name})
	}
	p.lines[i].points = append(p.lines[i].points, point)
}

// CheckPath refuses a file name that says neither SVG nor PNG.
func CheckPath(path string) error {
	if extension := strings.ToLower(filepath.Ext(path)); extension != ".svg" && extension != ".png" {
		return fmt.Errorf("%s must end in .svg or .png", path)
	}
	return nil
}

const panelWidth, panelHeight, margin = 16 * vg.Centimeter, 10 * vg.Centimeter, 4 * vg.Millimeter

// Save writes the chart, which must have a point, whole or not at all.
func (c *Chart) Save(path string) error {
	if err := CheckPath(path); err != nil {
		return err
	}
	columns := int(math.Ceil(math.Sqrt(float64(len(c.panels)))))
	rows := (len(c.panels) + columns - 1) / columns
	width, height := vg.Length(columns)*panelWidth, vg.Length(rows)*panelHeight
	var canvas vg.CanvasWriterTo = vgsvg.New(width, height)
	if strings.EqualFold(filepath.Ext(path), ".png") {
		canvas = vgimg.PngCanvas{Canvas: vgimg.NewWith(vgimg.UseWH(width, height), vgimg.UseDPI(144))}
	}
	page := draw.New(canvas)
	page.SetColor(color.White) // or the text vanishes on a dark page
	page.Fill(page.Path())
	tiles := draw.Tiles{Rows: rows, Cols: columns, PadX: 2 * margin, PadY: 2 * margin, PadTop: margin, PadBottom: margin, PadLeft: margin, PadRight: margin}
	for i, p := range c.panels {
		if err := c.draw(p, tiles.At(page, i%columns, i/columns)); err != nil {
			return err
		}
	}
	var file bytes.Buffer
	if _, err := canvas.WriteTo(&file); err != nil {
		return err
	}
	return renameio.WriteFile(path, file.Bytes(), 0o666, renameio.WithTempDir(filepath.Dir(path)))
}

// Okabe and Ito's colours, which readers who are colour-blind can tell apart, and a shape for each.
var (
	colours = []color.RGBA{{0, 114, 178, 255}, {213, 94, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255}, {230, 159, 0, 255}, {86, 180, 233, 255}}
	shapes  = []draw.GlyphDrawer{draw.CircleGlyph{}, draw.BoxGlyph{}, draw.PyramidGlyph{}, draw.RingGlyph{}, draw.SquareGlyph{}}
)

const legendWidth = 2.8 * vg.Centimeter

func (c *Chart) draw(from *panel, on draw.Canvas) error {
	var xs []int
	for _, l := range from.lines {
		for _, point := range l.points {
			xs = append(xs, point.X)
		}
	}
	xs = slices.Compact(slices.Sorted(slices.Values(xs)))

	p, legend, grid := plot.New(), plot.NewLegend(), plotter.NewGrid()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text, p.Title.Padding = from.title, c.XLabel, c.YLabel, margin
	for _, f := range []*font.Font{
		&p.Title.TextStyle.Font, &p.X.Label.TextStyle.Font, &p.Y.Label.TextStyle.Font, &p.X.Tick.Label.Font, &p.Y.Tick.Label.Font, &legend.TextStyle.Font,
	} {
		f.Variant, f.Size = "Sans", 10
	}
	grid.Vertical.Color, grid.Horizontal.Color = nil, color.Gray{Y: 225}
	p.Add(grid)
	for i, l := range from.lines {
		// Lines are set a little apart, so that their intervals do not hide each other.
		shift := 0.25 * (float64(i) - float64(len(from.lines)-1)/2) / float64(len(from.lines))
		curve, marks, bars, err := l.plotters(xs, shift)
		if err != nil {
			return err
		}
		colour := colours[i%len(colours)]
		curve.Color, marks.Color, bars.Color = colour, colour, colour
		curve.Width, marks.Shape, marks.Radius = 1.5, shapes[i%len(shapes)], 3
		p.Add(bars, curve, marks)
		legend.Add(l.name, curve, marks)
	}
	var ticks plot.ConstantTicks
	for i, x := range xs {
		ticks = append(ticks, plot.Tick{Value: float64(i), Label: strconv.Itoa(x)})
	}
	p.X.Tick.Marker, p.X.Min, p.X.Max = ticks, -0.3, float64(len(xs))-0.7
	p.Y.Tick.Marker, p.Y.Min, p.Y.Max = plot.TickerFunc(roundTicks), 0, 1.05*p.Y.Max
	p.Draw(draw.Crop(on, 0, -legendWidth, 0, 0))
	legend.Top, legend.Left, legend.Padding = true, true, 3
	legend.Draw(draw.Crop(on, on.Size().X-legendWidth+margin/2, 0, 0, -2*margin))
	return nil
}

// roundTicks labels three to eight multiples of 1, 2 or 5 times a power of ten, from 0 up.
func roundTicks(_, top float64) (ticks []plot.Tick) {
	power := math.Floor(math.Log10(top / 8))
	step := math.Pow(10, power)
	for _, factor := range []float64{2, 2.5, 2} {
		if top/step > 8 {
			step *= factor
		}
	}
	for i := 0.0; i*step <= top; i++ {
		ticks = append(ticks, plot.Tick{Value: i * step, Label: strconv.FormatFloat(i*step, 'f', max(0, -int(power)), 64)})
	}
	return ticks
}

func (l *line) plotters(xs []int, shift float64) (*plotter.Line, *plotter.Scatter, *plotter.YErrorBars, error) {
	var data struct {
		plotter.XYs
		plotter.YErrors
	}
	for _, point := range slices.SortedFunc(slices.Values(l.points), func(a, b Point) int { return a.X - b.X }) {
		data.XYs = append(data.XYs, plotter.XY{X: float64(slices.Index(xs, point.X)) + shift, Y: point.Y})
		data.YErrors = append(data.YErrors, struct{ Low, High float64 }{point.Y - point.Low, point.High - point.Y})
	}
	curve, marks, err := plotter.NewLinePoints(data)
	if err != nil {
		return nil, nil, nil, err
	}
	bars, err := plotter.NewYErrorBars(data)
	return curve, marks, bars, err
}
