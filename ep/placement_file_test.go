package ep_test

import (
	_ "embed"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/ep"
)

// The sample stands for what users have stored, so it never changes.
//
//go:embed testdata/placement.json
var storedPlacement string

func readPlacement(t *testing.T, text string) (*ep.PlacementFile, error) {
	path := filepath.Join(t.TempDir(), "placement.json")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return ep.ReadPlacementFile(path)
}

func TestPlacementFileOfVersionOneIsReadAndWritten(t *testing.T) {
	file, err := readPlacement(t, "\ufeff"+storedPlacement)
	require.NoError(t, err)
	assert.Equal(t, []int{4, 2, 3}, []int{file.Experts, file.Ranks, file.MaxLocalExperts()})
	for layer, want := range map[int]ep.Table{3: {{0, 1}, {0}, {1}, {1}}, 7: {{0}, {1}, {1}, {0}}} {
		table, err := file.Table(layer)
		require.NoError(t, err)
		assert.Equal(t, want, table)
	}
	text, err := file.MarshalJSON()
	require.NoError(t, err)
	assert.Equal(t, storedPlacement, string(text))
	var again ep.PlacementFile
	require.NoError(t, json.Unmarshal(text, &again))
	assert.Equal(t, *file, again)

	delete(file.Tables, ep.EveryLayer)
	_, err = file.Table(7)
	assert.ErrorContains(t, err, "no table for layer 7, but for [3]")
	file.Ranks = 1
	_, err = json.Marshal(file)
	assert.ErrorIs(t, err, ep.ErrBadInput)
}

func TestBadPlacementFileIsExplained(t *testing.T) {
	for _, c := range []struct{ from, to, want string }{
		{"]}\n", "", "line 3 is not valid JSON"},
		{"epmesh-placement", "other", "not a placement"},
		{storedPlacement, "[[0], [1]]", "not a placement"},
		{`"format_version": 1`, `"format_version": 2`, "format_version is not 1"},
		{`"ranks": 2,`, "", "ranks is 0, outside 1..1024"},
		{`"layers"`, `"tables"`, "there is no table"},
		{`"layer": 3, `, "", "every layer has two tables"},
		{`"layer": 3`, `"layer": -3`, "layer -3 is negative"},
		{"[0,1]", "[0,2]", "layer 3: placement puts expert 0 on rank 2, outside 0..1"},
		{"[0,1]", "[1,1]", "on rank 1 twice"},
		{"[0,1]", "[]", "gives expert 0 no rank"},
		{"[0,1],", "", "lists 3 experts"},
		{"[0,1]", "[null]", "expert 0 has null for a rank"},
		{"[0,1]", "[0.5]", "line 3: layers.table cannot be the number 0.5"},
	} {
		_, err := readPlacement(t, strings.Replace(storedPlacement, c.from, c.to, 1))
		assert.ErrorIs(t, err, ep.ErrBadInput)
		assert.ErrorContains(t, err, c.want)
	}
}
