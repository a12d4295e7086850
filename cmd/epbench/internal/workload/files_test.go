package workload

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func file(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "config.json")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func refuses[T any](t *testing.T, load func(string) (T, error), messages map[string]string) {
	t.Helper()
	for text, want := range messages {
		path := file(t, text)
		_, err := load(path)
		assert.ErrorContains(t, err, want, "%q", text)
		assert.ErrorContains(t, err, path)
	}
}

// savedAs returns text as various editors and shells would save it.
func savedAs(text string) []string {
	wide := func(order binary.AppendByteOrder, text string) string {
		var data []byte
		for _, unit := range utf16.Encode([]rune(text)) {
			data = order.AppendUint16(data, unit)
		}
		return string(data)
	}
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	return []string{
		text, crlf, "\ufeff" + text, strings.ReplaceAll(text, "\n", "\r"), strings.ReplaceAll(text, "\n", "\n\ufeff"),
		"\n" + strings.ReplaceAll(text, "\n", "\n \t\n") + "\n\n",
		wide(binary.LittleEndian, "\ufeff"+crlf), wide(binary.BigEndian, "\ufeff"+text),
		wide(binary.LittleEndian, text), wide(binary.BigEndian, text),
	}
}

func TestPlanMarksKilledRanksIncludingZero(t *testing.T) {
	for _, text := range savedAs("[[1, 0],\n[0, 5, -2, 1],\n[-0, 1.0]]") {
		plan, err := LoadPlan(file(t, text))
		require.NoError(t, err)
		assert.Equal(t, Plan{
			{Ranks: []int{0, 1}}, {Ranks: []int{0, 1, 2, 5}, Killed: []int{2}}, {Ranks: []int{0, 1}, Killed: []int{0}},
		}, plan)
		assert.Equal(t, []int{0, 1, 5}, plan[1].Survivors())
		assert.Equal(t, 6, plan.MaxRanks())
	}
}

func TestBadPlanNamesThePhase(t *testing.T) {
	refuses(t, LoadPlan, map[string]string{
		`[]`:                "a plan is a list of phases",
		`{"phases": [[0]]}`: "a plan is a list of phases",
		`[0, 1]`:            "phase 0, 0: it is not a list",
		`[[0], []]`:         "phase 1, []: it needs at least one rank",
		`[[0], [-0, -1]]`:   "phase 1, [-0,-1]: it needs at least one rank that is not killed",
		`[[0], [0, 1, -1]]`: "phase 1, [0,1,-1]: rank 1 is listed twice",
		`[[0], [0, 1.5]]`:   "phase 1, [0,1.5]: 1.5 is not a rank",
		`[[0], [null]]`:     "phase 1, [null]: null is not a rank",
		`[[0], [NaN]]`:      `"NaN" is not a rank`,
		"[[0],\n[1],\n]":    "after phase 1: line 2 is not valid JSON: remove the comma",
		`[[0], [1024]]`:     "0..1023",
		"[[0],\n[0 1]]":     "phase 1: line 2 is not valid JSON",
		`[[0], [0, 1]`:      "after phase 1: line 1",
	})
}

func TestBadRoutingFileNamesThePlace(t *testing.T) {
	const good = "{\"topk_ids\": [0, 1]}\r\n\r\n"
	refuses(t, LoadRouting, map[string]string{
		`[]`:                                                            "0 counts",
		`[1, -2]`:                                                       "expert 1 has count -2",
		good + `{"topk_ids": [0, 1`:                                     "line 3 is not valid JSON",
		good + `{"topk_ids": 4}`:                                        "line 3: topk_ids is 4",
		good + `{"topk_ids": [0]}`:                                      "line 3: there are 1 ids but earlier tokens have 2",
		good + `{"topk_ids": [0, -2]}`:                                  "line 3: slot 1: expert -2",
		good + `{"topk_ids": [0, 4294967297]}`:                          "line 3: slot 1: expert 4294967297",
		good + `{"topk_ids": [[0, 1], 2]}`:                              "line 3: topk_ids has 2 among",
		good + `{"topk_ids": [[0, 1], [2, null]]}`:                      "line 3: token 1: slot 1: expert null",
		good + `{"topk_ids": [0, 1], "topk_weights": [1]}`:              "line 3: there are 1 weights for 2 ids",
		good + `{"topk_ids": [0, 1], "topk_weights": [1, NaN]}`:         "line 3: slot 1: weight",
		good + `{"topk_ids": [[0, 1], [1, 2]], "topk_weights": [1, 1]}`: "line 3: topk_weights has 1 tokens",
	})
	_, err := LoadRouting("skew")
	assert.ErrorContains(t, err, "neither uniform, skewed nor a file")
}
