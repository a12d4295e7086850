package chart

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func labels(a axis) (all []string) {
	for _, tick := range a.ticks() {
		all = append(all, tick.Label)
	}
	return all
}

func TestAxisFitsTheValuesAndNotTheWidestInterval(t *testing.T) {
	narrow := []mark{{y: 100, low: 90, high: 110}, {y: 200, low: 180, high: 220}}
	assert.InDelta(t, 231, fitAxis(narrow).top, 1e-9)
	wide := fitAxis(append(narrow, mark{y: 150, low: 1, high: 20000}))
	assert.Equal(t, axis{0, 315}, wide)
	assert.Equal(t, []string{"0", "50", "100", "150", "200", "250", "300"}, labels(wide))

	outlier := fitAxis(append(narrow, mark{y: 4000, low: 4000, high: 4000}))
	assert.True(t, outlier.logarithmic())
	assert.Equal(t, []string{"100", "200", "500", "1000", "2000"}, labels(outlier))
	assert.Equal(t, []string{"0.0", "0.2", "0.4", "0.6", "0.8", "1.0"}, labels(fitAxis([]mark{{}})))
}

func TestChartShowsItsCaptionAndScalesMediansApartFromTails(t *testing.T) {
	c := Chart{Caption: []string{"hidden 7168, 256 experts", strings.Repeat("long ", 100)}, XLabel: "channels", Unit: "µs"}
	c.Add("4 tokens", "1 worker", Point{X: 4, P50: 80, Low: 2, High: 3210, P99: 690})
	c.Add("4 tokens", "1 worker", Point{X: 1, P50: 100, Low: 95, High: 105, P99: 130})
	path := filepath.Join(t.TempDir(), "chart.svg")
	require.NoError(t, c.Save(path))
	svg, err := os.ReadFile(path)
	require.NoError(t, err)
	for _, text := range []string{"hidden 7168, 256 experts", "4 tokens", "1 worker", "p99 round, in µs", "700", "140"} {
		assert.Contains(t, string(svg), ">"+text+"<")
	}
	assert.NotContains(t, string(svg), ">3000<")
	assert.Equal(t, 100, strings.Count(string(svg), "long"))
	assert.Greater(t, strings.Count(string(svg), ">long"), 1, "the caption was not wrapped")
}
