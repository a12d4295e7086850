package tests

import (
	"bytes"
	"encoding/csv"
	"encoding/json"
	"image/png"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const quickSweep = "sweep --device cpu --repeats 2 --iters 10" + small

type sweepReport struct {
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

// retime returns a report with every median set to p50, in an interval that is wider by a factor each way.
func retime(t *testing.T, text string, p50, spread float64) string {
	t.Helper()
	report := decode[map[string]any](t, text)
	results, isSweep := report["results"].([]any)
	if !isSweep {
		results = []any{report}
	}
	for _, result := range results {
		m := result.(map[string]any)
		m["round_us"].(map[string]any)["p50"], m["ci95_us"] = p50, []float64{p50 / spread, p50 * spread}
	}
	changed, err := json.MarshalIndent(report, "", " ")
	require.NoError(t, err)
	return string(changed)
}

func TestDiff(t *testing.T) {
	t.Parallel()
	run := start(t, epbench(t), args("run --json --device cpu"+small)).succeeds()
	sweep := start(t, epbench(t), args(quickSweep+" --json --workers 1 --channels 1,2")).succeeds()
	diff := func(old, now, flags string) *process {
		return start(t, epbench(t), args("diff "+flags, writeFile(t, "old.json", []byte(old)), writeFile(t, "new.json", []byte(now))))
	}

	for _, report := range []string{run, sweep} {
		diff(report, report, "").succeeds()
		old := retime(t, report, 100, 1.01)
		for _, c := range []struct {
			now, flags, finding string
			status              int
		}{
			{retime(t, report, 130, 1.01), "", "slower", 1},
			{retime(t, report, 130, 1.5), "", "within the noise", 0},
			{retime(t, report, 130, 1.01), "--threshold 40%", "within the threshold", 0},
			{retime(t, report, 106, 1.01), "", "within the threshold", 0},
			{retime(t, report, 106, 1.01), "--threshold 5", "slower", 1},
			{retime(t, report, 50, 1.01), "", "faster", 0},
			{strings.ReplaceAll(old, `"verified": true`, `"verified": false`), "", "wrong result", 1},
			{"\ufeff" + strings.ReplaceAll(old, "\n", "\r\n"), "", "within the noise", 0},
			{string(bytesOf(utf16.Encode([]rune("\ufeff" + old)))), "", "within the noise", 0},
		} {
			p := diff(old, c.now, c.flags)
			assert.Equal(t, c.status, p.status(), "%s %s: %s", c.finding, c.flags, &p.stderr)
			assert.Contains(t, p.stdout.String(), c.finding)
		}
		noisy := diff(old, retime(t, report, 130, 1.5), "")
		noisy.succeeds()
		assert.Contains(t, noisy.stderr.String(), "30.0% passes only because")
	}

	for cause, now := range map[string]string{
		"empty":               "",
		"not one JSON object": run[:len(run)/2],
		"not a report":        `{"alltoallv_us": 12.5}`,
		"one of sweep":        sweep,
		"format_version is 2": strings.Replace(run, `"format_version": 1`, `"format_version": 2`, 1),
		"--hidden 192":        strings.Replace(run, `"hidden": 192`, `"hidden": 256`, 1),
		"--phased false":      strings.Replace(run, `"hidden": 192`, `"hidden": 192, "phased": true`, 1),
		"--copy-out false":    strings.Replace(run, `"hidden": 192`, `"hidden": 192, "copy_out": true`, 1),
		"simulator":           strings.Replace(run, `"device": "cpu"`, `"device": "cuda-sim"`, 1),
		"ci95_us":             strings.Replace(run, `"ci95_us"`, `"interval"`, 1),
	} {
		diff(run, now, "").fails(2, "new.json", cause)
	}
}
