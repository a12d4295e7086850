package tests

import (
	"bytes"
	"encoding/csv"
	"fmt"
	"image/png"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const quickSweep = "sweep --device cpu --repeats 2 --iters 10" + small

type sweepReport struct {
	Repeats  int
	EndedBy  string `json:"ended_by"`
	Results  []measurement
	Verdicts []struct {
		Best         string
		Tied, Slower []string
	}
}

func TestSweepMeasuresEverySettingAndDrawsThem(t *testing.T) {
	t.Parallel()
	plot := filepath.Join(t.TempDir(), "chart.svg")
	report := decode[sweepReport](t, start(t, epbench(t), args(quickSweep+" --json --workers 1,2 --channels 1,3 --plot", plot)).succeeds())
	var settings [][2]int
	for _, m := range report.Results {
		m.check(t)
		assert.Equal(t, "tcp", m.Transport)
		assert.Positive(t, m.WireBytes)
		settings = append(settings, [2]int{m.Workers, m.Channels})
	}
	assert.Equal(t, [][2]int{{1, 1}, {1, 3}, {2, 1}, {2, 3}}, settings)
	require.Len(t, report.Verdicts, 1)
	assert.Len(t, append(report.Verdicts[0].Tied, report.Verdicts[0].Slower...), 3)
	svg, err := os.ReadFile(plot)
	require.NoError(t, err)
	assert.Regexp(t, `(?s)<svg.*channels.*1 worker.*2 workers`, string(svg))
}

func TestSweepJudgesEachWorkloadApartAndGivesNotices(t *testing.T) {
	t.Parallel()
	p := start(t, epbench(t), args(quickSweep+" --workers 1 --channels 1 --transport shm,tcp --dtype bf16,fp8"))
	assert.Regexp(t, `(?s)95% interval.*At 6 tokens in bf16, the best setting is 1 worker × 1 channel on .*At 6 tokens in fp8`, p.succeeds())
	assert.Regexp(t, `no payload.*\(1 worker × 1 channel on shm\)`, p.stderr.String())
}

func TestSweepWritesCSVAndPNG(t *testing.T) {
	t.Parallel()
	plot := filepath.Join(t.TempDir(), "chart.png")
	text := start(t, epbench(t), args(quickSweep+" --csv --workers 1 --channels 1 --tokens 2 --plot", plot)).succeeds()
	rows, err := csv.NewReader(strings.NewReader(text)).ReadAll()
	require.NoError(t, err)
	require.Len(t, rows, 3)
	assert.Equal(t, []string{"tokens", "6", "2"}, []string{rows[0][0], rows[1][0], rows[2][0]})
	image, err := os.ReadFile(plot)
	require.NoError(t, err)
	_, err = png.Decode(bytes.NewReader(image))
	assert.NoError(t, err)
}

func TestSweepOnAStore(t *testing.T) {
	t.Parallel()
	ranks := startRanks(t, 2, func(int) []string { return args(quickSweep + " --json --transport tcp --workers 1 --channels 1,2") })
	assert.Len(t, decode[sweepReport](t, ranks[0].succeeds()).Results, 2)
	assert.Empty(t, ranks[1].succeeds())
}

func TestSweepSaysWhetherThePrecisionOrTheTimeEndedIt(t *testing.T) {
	t.Parallel()
	const sweep = quickSweep + " --workers 1 --channels 1"
	// No machine is so noisy as to miss this precision, so rank 0 ends the sweep, and the other must hear of it.
	ranks := startRanks(t, 2, func(int) []string { return args(sweep + " --json --repeats 3 --precision 1e300%") })
	report := decode[sweepReport](t, ranks[0].succeeds())
	assert.Equal(t, []any{3, "precision"}, []any{report.Repeats, report.EndedBy})
	assert.Empty(t, ranks[1].succeeds())

	// Only equal medians would have this one, and they will not come about in every setting.
	p := start(t, epbench(t), args(sweep+" --transport inproc --tokens 1,2,3,4 --repeats 9 --precision 1e-9% --time-limit 1ns"))
	assert.Regexp(t, `2 interleaved repeats.*until the time limit`, p.succeeds())
	assert.Contains(t, p.stderr.String(), "the time limit of 1ns ended the sweep after 2 repeats")

	for flags, cause := range map[string]string{
		"--repeats 10001": "outside 2..10000", "--precision 0": "positive", "--precision tight": "percentage",
		"--time-limit 1m": "give --precision", "--precision 5% --time-limit 0s": "--time-limit is 0s",
		"--layout per-token --combine local,exact": "local",
	} {
		start(t, epbench(t), args(sweep+" "+flags)).fails(2, cause)
	}
}

func TestSweepTakesListsOfCombines(t *testing.T) {
	t.Parallel()
	text := start(t, epbench(t), args(quickSweep+" --json --transport inproc --workers 1 --channels 1 --combine exact,local --combine-dtype bf16,fp8")).succeeds()
	var ran []string
	for _, m := range decode[struct{ Results []map[string]any }](t, text).Results {
		ran = append(ran, fmt.Sprint(m["combine"], " ", m["combine_dtype"], " ", m["verified"]))
	}
	assert.Equal(t, []string{"exact bf16 true", "local bf16 true", "exact fp8 true", "local fp8 true"}, ran)
	assert.Regexp(t, `(?s)outputs in bf16, the best setting is [^(]*(exact|local) combine.*outputs in fp8, the best`, text)
	report := writeFile(t, "sweep.json", []byte(text))
	assert.Regexp(t, `(?s)combine +outputs.*local +fp8`, start(t, epbench(t), args("diff", report, report)).succeeds())
}

func TestTransferNamesItsWayAndItsVerdictQuotesItsTable(t *testing.T) {
	t.Parallel()
	text := start(t, epbench(t), args("transfer --device cpu --transport auto --block-size 64KiB --batch 3 --iters 4 --channels 1,2 --repeats 2")).succeeds()
	assert.Contains(t, text, "to 1 by shm: ")
	best := regexp.MustCompile(`best setting is 1 worker × (\d) channels? \(([\d.]+) µs\)`).FindStringSubmatch(text)
	require.NotNil(t, best, text)
	assert.Regexp(t, `(?m) `+regexp.QuoteMeta(best[2])+` +\S+ to \S+ +1 +`+best[1]+`$`, text)
}
