// Package chart draws medians with their intervals, and p99s, as SVG or PNG.
package chart

import (
	"bytes"
	"fmt"
	"image/color"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
	"gonum.org/v1/plot/vg/vgsvg"
)

// Chart is a grid of panels under a caption. A panel has two plots side by side, one of medians and one of p99s,
// so that a long tail cannot flatten the medians. The zero value, given its labels, is ready for Add.
type Chart struct {
	Caption      []string // paragraphs, which are wrapped to the chart's width
	XLabel, Unit string
	panels       []*panel
}

type panel struct {
	title string
	lines []*line
}

type line struct {
	name   string
	points []Point
}

// Point is a median, its 95% interval and a p99. The values of X are spaced evenly, whatever they are.
type Point struct {
	X                   int
	P50, Low, High, P99 float64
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

const panelWidth, panelHeight, margin = 25 * vg.Centimeter, 8.5 * vg.Centimeter, 4 * vg.Millimeter

// Save writes the chart, which must have a point, whole or not at all.
func (c *Chart) Save(path string) error {
	if err := CheckPath(path); err != nil {
		return err
	}
	columns := int(math.Ceil(math.Sqrt(float64(len(c.panels)) / 3)))
	rows := (len(c.panels) + columns - 1) / columns
	width, style := vg.Length(columns)*panelWidth, textStyle(10)
	caption := wrap(c.Caption, style, width-2*margin)
	captionHeight := margin + vg.Length(len(caption))*lineHeight
	height := captionHeight + vg.Length(rows)*panelHeight

	var canvas vg.CanvasWriterTo = vgsvg.New(width, height)
	if strings.EqualFold(filepath.Ext(path), ".png") {
		canvas = vgimg.PngCanvas{Canvas: vgimg.NewWith(vgimg.UseWH(width, height), vgimg.UseDPI(144))}
	}
	page := draw.New(canvas)
	page.SetColor(color.White) // or the text vanishes on a dark page
	page.Fill(page.Path())
	for i, line := range caption {
		page.FillText(style, vg.Point{X: margin, Y: height - margin - vg.Length(i)*lineHeight}, line)
	}
	tiles := draw.Tiles{
		Rows: rows, Cols: columns, PadX: 2 * margin, PadY: margin, PadTop: captionHeight + margin, PadBottom: margin, PadLeft: margin, PadRight: margin,
	}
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

const lineHeight vg.Length = 14

// textStyle is for text that hangs from its top left corner.
func textStyle(size vg.Length) text.Style {
	face := plot.DefaultFont
	face.Variant, face.Size = "Sans", size
	return text.Style{Color: color.Black, Font: face, YAlign: text.YTop, Handler: plot.DefaultTextHandler}
}

// wrap breaks paragraphs at spaces into lines that fit a width.
func wrap(paragraphs []string, style text.Style, width vg.Length) (lines []string) {
	for _, paragraph := range paragraphs {
		for i, word := range strings.Fields(paragraph) {
			if last := len(lines) - 1; i > 0 && style.Width(lines[last]+" "+word) <= width {
				lines[last] += " " + word
			} else {
				lines = append(lines, word)
			}
		}
	}
	return lines
}
