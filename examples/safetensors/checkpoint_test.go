package safetensors

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCheckpointsOpenShardedOrNot(t *testing.T) {
	x, y := described("x", "U8", "2", "0,2"), described("y", "U8", "2", "2,4")
	sharded := func(weightMap string) map[string]string {
		return map[string]string{
			"1.safetensors": holding(x), "2.safetensors": holding(y),
			indexName: `{"metadata":{"total_size":4},"weight_map":{` + weightMap + `}}`,
		}
	}
	const both = `"x":"1.safetensors","y":"2.safetensors"`
	for name, c := range map[string]struct {
		files       map[string]string
		path, cause string
	}{
		"sharded directory": {files: sharded(both)},
		"index":             {files: sharded(both), path: indexName},
		"single directory":  {files: map[string]string{singleName: holding(x, y), "io.safetensors": holding()}},
		"single file":       {files: map[string]string{"w": holding(x, y)}, path: "w"},
		"another name":      {files: map[string]string{"w.safetensors": holding(x, y)}},
		"no checkpoint":     {cause: "has neither"},
		"missing shard":     {files: sharded(`"x":"1.safetensors","y":"3.safetensors"`), cause: "3.safetensors: no such file"},
		"wrong shard":       {files: sharded(`"x":"2.safetensors"`), cause: "does not hold it"},
		"shard outside":     {files: sharded(`"x":"../1.safetensors"`), cause: "outside the checkpoint's directory"},
		"damaged index":     {files: sharded(`"x"`), cause: "not a checkpoint index"},
		"a config":          {files: map[string]string{"config.json": "{}"}, path: "config.json", cause: "no weight_map"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for file, contents := range c.files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(contents), 0o600))
			}
			f, err := OpenCheckpoint(filepath.Join(dir, c.path))
			if c.cause != "" {
				require.ErrorContains(t, err, c.cause)
				return
			}
			require.NoError(t, err)
			assert.Len(t, f.Tensors(), 2)
			for name, want := range map[string]string{"x": "ab", "y": "cd"} {
				assert.Equal(t, want, string(read(t, f, name).Data))
			}
			assert.NoError(t, f.Close())
		})
	}
}
