package tests

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// asIfOn returns the text of a simulator's report, as if a GPU of that name had made it. The medians of the round
// and of the kernels become the given ones, and the text is otherwise as epbench printed it.
func asIfOn(t *testing.T, text, gpuName string, medians map[string]string) string {
	t.Helper()
	report := decode[struct {
		runReport
		DeviceName string `json:"device_name"`
	}](t, text)
	edits := []string{`"cuda-sim"`, `"cuda"`, report.DeviceName, "GPU 0 (" + gpuName + ")"}
	for name, median := range medians {
		old := report.Kernels[name]
		if name == "round_us" {
			old = report.Round
		}
		number, err := json.Marshal(old.P50)
		require.NoError(t, err)
		_, after, found := strings.Cut(text, `"`+name+`": `)
		require.True(t, found, name)
		opening, _, _ := strings.Cut(after, string(number))
		edits = append(edits, `"`+name+`": `+opening+string(number), `"`+name+`": `+opening+median)
	}
	return strings.NewReplacer(edits...).Replace(text)
}

func TestJudgeHoldsAReportToItsTarget(t *testing.T) {
	t.Parallel()
	judge := filepath.Join(checkout(t), "scripts", "gpu-check", "judge")
	simulated := func(flags string) string {
		return start(t, epbenchSim(t), args("run --json --device cuda-sim --graph --iters 3 "+flags+small)).succeeds()
	}
	phased, alone := simulated("--phased"), simulated("--ranks 1")
	const h100 = "NVIDIA H100 80GB HBM3"
	round := func(median string) map[string]string { return map[string]string{"round_us": median} }

	for _, c := range []struct {
		report, target string
		status         int
		output         string
	}{
		{phased, "13", 0, `^shape: verified on cuda-sim, which times no GPU\n$`},
		{asIfOn(t, phased, h100, round("13")), "13", 0, `^shape: 13.0 µs, target 13 µs: met\n`},
		{asIfOn(t, phased, h100, round("9.5")), "13", 0, `^shape: 9.5 µs, target 13 µs: met\n`},
		{asIfOn(t, phased, h100, round("113.2")), "13", 1, `^shape: 113.2 µs, target 13 µs: MISSED\n`},
		{asIfOn(t, phased, "NVIDIA A100", round("20")), "13", 0, `^shape: 20.0 µs, target 13 µs: MISSED \(the target is for an H100`},
		{asIfOn(t, phased, h100, map[string]string{
			"round_us": "9", "dispatch_send": "1.5", "dispatch_receive": "2.5", "combine_send": "0.5", "combine_receive": "4",
		}), "13", 0, `dispatch_send 1.5, dispatch_receive 2.5, combine_send 0.5, combine_receive 4.0\n$`},
		{asIfOn(t, alone, h100, round("22.7")), "21.7 5", 0, `target 21.7 µs \+ 5%: met\n.*of a device copy\n$`},
		{asIfOn(t, alone, h100, round("22.9")), "21.7 5", 1, `MISSED`},
		{strings.Replace(phased, `"verified": true`, `"verified": false`, 1), "13", 1, `no verified time`},
		{strings.Replace(phased, "round_us", "lap_us", 1), "13", 1, `no verified time`},
		{"", "13", 1, `no verified time`},
	} {
		p := start(t, judge, append([]string{writeFile(t, "report.json", []byte(c.report))}, args("shape "+c.target)...))
		assert.Equal(t, c.status, p.status(), "%s: %s", c.output, &p.stderr)
		assert.Regexp(t, c.output, p.stdout.String())
	}
}
