package tests

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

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
		times, isTransfer := m["batch_us"].(map[string]any)
		if !isTransfer {
			times = m["round_us"].(map[string]any)
		}
		times["p50"], m["ci95_us"] = p50, []float64{p50 / spread, p50 * spread}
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
			{retime(t, report, 300, 4), "--strict", "cannot tell", 3},
			{retime(t, report, 130, 1.01), "--strict", "slower", 1},
			{retime(t, report, 106, 1.01), "--strict --memory-threshold 0", "+7.5%", 0},
			{strings.ReplaceAll(old, `"registered_bytes": `, `"registered_bytes": 9`), "--memory-threshold 5%", "larger", 1},
			{strings.ReplaceAll(old, `"p99": `, `"p99": 9`), "--p99-threshold 5%", "slower", 1},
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

func TestDiffTakesTransfers(t *testing.T) {
	t.Parallel()
	report := start(t, epbench(t), args("transfer --json --device cpu --block-size 100 --batch 1,3 --iters 4")).succeeds()
	old := writeFile(t, "old.json", []byte(retime(t, report, 100, 1.01)))
	start(t, epbench(t), args("diff --strict", old, old)).succeeds()
	p := start(t, epbench(t), args("diff", old, writeFile(t, "new.json", []byte(retime(t, report, 130, 1.01)))))
	assert.Equal(t, 1, p.status())
	assert.Regexp(t, `(?s)block size.* 100 +3 +auto +1 +1 +100.0 +130.0 +\+30.0% +2.0% +slower`, p.stdout.String())
	start(t, epbench(t), args("diff --memory-threshold 0", old, old)).fails(2, "old.json", "registered_bytes")
}
