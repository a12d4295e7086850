package tests

import (
	"embed"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// release holds files that the release read, and the reports and outputs that it wrote for the commands below.
// They stand for what users have stored, so add to them and never write them again.
//
//go:embed testdata/release
var release embed.FS

func TestFilesOfTheReleaseStillOpenAndMeanTheSame(t *testing.T) {
	t.Parallel()
	read := func(t *testing.T, name string) []byte {
		data, err := release.ReadFile(path.Join("testdata/release", name))
		require.NoError(t, err)
		return data
	}
	stored := func(t *testing.T, name string) string { return writeFile(t, name, read(t, name)) }

	// diff pairs two results only if their settings agree, among them a digest of the routing that was drawn.
	for _, c := range []struct{ report, command, routing string }{
		{"run.json", "run --experts 12 --topk 3", ""},
		{"run-counts.json", "run --topk 3", "counts.json"},
		{"run-trace.json", "run", "trace.jsonl"},
		{"sweep.json", "sweep --experts 12 --topk 3 --workers 1 --channels 1,2 --repeats 2", ""},
	} {
		t.Run(c.report, func(t *testing.T) {
			command := args(c.command + " --json --device cpu --tokens 6 --hidden 192 --iters 8")
			if c.routing != "" {
				command = append(command, "--routing", stored(t, c.routing))
			}
			// The new times are replaced, so that this host's speed decides nothing.
			now := writeFile(t, "new.json", []byte(retime(t, start(t, epbench(t), command).succeeds(), 1e-9, 1)))
			changes := decode[struct {
				Results []struct {
					Old float64 `json:"old_us"`
				}
			}](t, start(t, epbench(t), args("diff --json", stored(t, c.report), now)).succeeds()).Results

			text := string(read(t, c.report))
			want := decode[struct{ Results []measurement }](t, text).Results
			if want == nil {
				want = []measurement{decode[measurement](t, text)}
			}
			require.Len(t, changes, len(want))
			for i, change := range changes {
				assert.Equal(t, want[i].Round.P50, change.Old)
			}
		})
	}

	t.Run("transfer.json", func(t *testing.T) {
		text := start(t, epbench(t), args("transfer --json --device cpu --block-size 100,64KiB --batch 3 --iters 8")).succeeds()
		now := writeFile(t, "new.json", []byte(retime(t, text, 1e-9, 1)))
		assert.Regexp(t, `(?s) 100 +3 +auto +1 +1 +0\.79 .*faster.* 65536 +3 +auto +1 +1 +5\.37 .*faster`,
			start(t, epbench(t), args("diff", stored(t, "transfer.json"), now)).succeeds())
	})

	for in, flags := range map[string]string{
		"layer.safetensors":         "--dtype fp8",
		"hidden-states.safetensors": "--dtype bf16 --experts 4",
	} {
		t.Run(in, func(t *testing.T) {
			out := filepath.Join(t.TempDir(), "out.safetensors")
			start(t, epbench(t), args("replay --device cpu "+flags+" --out", out, stored(t, in))).succeeds()
			want, got := readTensors(t, stored(t, strings.Replace(in, ".", "-out.", 1))), readTensors(t, out)
			require.Contains(t, want, "combined")
			for name, tensor := range want {
				assert.Equal(t, tensor, got[name])
			}
		})
	}

	t.Run("plan.json", func(t *testing.T) {
		playPlan(t, epbench(t), "--device cpu", stored(t, "plan.json"),
			phase{Ranks: []int{0, 2}},
			phase{Ranks: []int{0, 1, 2}, Failed: []int{0}, lost: true},
			phase{Ranks: []int{0, 1, 2}, Failed: []int{2}, lost: true})
	})
}
