package tests

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/safetensors"
)

//go:embed testdata/conformance/*.safetensors testdata/conformance/expected.json
var conformance embed.FS

// conformanceCase is a captured layer in one dtype, and the SHA-256 of each tensor that replaying it gives.
type conformanceCase struct {
	name, dtype string
	Exact       map[string]string
	Local       map[string]string // of combined, by the number of ranks
	CombineFP8  map[string]string `json:"fp8_combine"` // the same, with 0 for the exact combine
}

func conformanceFile(t *testing.T, name string) []byte {
	t.Helper()
	data, err := conformance.ReadFile("testdata/conformance/" + name)
	require.NoError(t, err)
	return data
}

func conformanceCases(t *testing.T) (cases []conformanceCase) {
	t.Helper()
	expected := decode[map[string]map[string]conformanceCase](t, string(conformanceFile(t, "expected.json")))
	for _, name := range slices.Sorted(maps.Keys(expected)) {
		for _, dtype := range slices.Sorted(maps.Keys(expected[name])) {
			c := expected[name][dtype]
			c.name, c.dtype = name, dtype
			cases = append(cases, c)
		}
	}
	require.NotEmpty(t, cases)
	return cases
}

func readTensors(t *testing.T, path string) map[string]safetensors.Tensor {
	t.Helper()
	file, err := safetensors.Open(path)
	require.NoError(t, err)
	defer file.Close()
	tensors := map[string]safetensors.Tensor{}
	for _, info := range file.Tensors() {
		tensors[info.Name], err = file.Read(info.Name)
		require.NoError(t, err)
	}
	return tensors
}

func digests(t *testing.T, path string) map[string]string {
	t.Helper()
	sums := map[string]string{}
	for name, tensor := range readTensors(t, path) {
		sums[name] = fmt.Sprintf("%x", sha256.Sum256(tensor.Data))
	}
	return sums
}

// replay runs the case in a parallel subtest, on so many ranks unless its file sets their number.
func (c conformanceCase) replay(t *testing.T, program string, ranks int, flags string) {
	t.Run(fmt.Sprintf("%s %s %d %s", c.name, c.dtype, ranks, strings.ReplaceAll(flags, "--", "")), func(t *testing.T) {
		t.Parallel()
		in, out := writeFile(t, "in.safetensors", conformanceFile(t, c.name+".safetensors")), filepath.Join(t.TempDir(), "out.safetensors")
		if split, found := readTensors(t, in)["tokens_per_rank"]; found {
			ranks = split.Shape[0]
		}
		start(t, program, args(fmt.Sprintf("replay --dtype %s --ranks %d %s --out", c.dtype, ranks, flags), out, in)).succeeds()
		want, summers := maps.Clone(c.Exact), "0"
		if strings.Contains(flags, "--combine local") {
			summers = strconv.Itoa(ranks)
			want["combined"] = c.Local[summers]
		}
		if strings.Contains(flags, fp8Combine) {
			want["combined"] = c.CombineFP8[summers]
		}
		assert.Equal(t, want, digests(t, out))
	})
}

// formats are the options that no result depends on, and the local combine. Their number is prime to that of
// the dtypes and of the rank counts, so that rotating through all three varies the combinations.
var formats = []string{"", "--combine local", "--layout batched", "--alignment 16", "--combine local --layout batched"}

func TestConformanceOnEveryTransport(t *testing.T) {
	for i, transport := range []string{"shm", "rma", "inproc", "shm --copy-out", "tcp --workers 2 --channels 3"} {
		for j, c := range conformanceCases(t) {
			c.replay(t, epbench(t), 4-(i+j)%4, "--device cpu --transport "+transport+" "+formats[(i+j)%len(formats)])
		}
	}
}

var gpuPaths = []string{
	"--transport shm --window host",
	"--transport shm --window device --graph",
	"--transport tcp --window device",
	"--transport shm --window host --graph",
	"--transport shm --window device",
	"--transport tcp --window host --graph",
	"--transport inproc --window device --graph",
}

// replayPaths has four more, which keeps its length prime to those of the other lists.
var replayPaths = append(slices.Clone(gpuPaths),
	"--phased", "--phased --graph --copy-out", "--transport shm --copy-out", "--transport tcp --graph --copy-out")

const perToken, fp8Combine, chunks = " --layout per-token --combine local", " --combine-dtype fp8", " --chunk-tokens 3"

// prefillFormats has those three alone and together, and chunks in the other layouts. Their number is prime too.
var prefillFormats = []string{
	perToken, fp8Combine, chunks, perToken + fp8Combine, perToken + chunks, fp8Combine + chunks, perToken + fp8Combine + chunks,
	chunks + " --layout batched", chunks + " --alignment 16", chunks + fp8Combine + " --combine local", fp8Combine + " --combine local --layout batched",
}

func TestPrefillConformanceOnEveryTransport(t *testing.T) {
	paths := []string{"shm", "rma", "inproc --threads 2", "shm --copy-out", "tcp --workers 2 --channels 3"}
	for i, c := range slices.Repeat(conformanceCases(t), 2) {
		c.replay(t, epbench(t), 4-i%4, "--device cpu --transport "+paths[i%len(paths)]+prefillFormats[i%len(prefillFormats)])
	}
}

// prefillOnGPU returns the flags of case i, which are phased for half of the cases that can be.
func prefillOnGPU(i int) string {
	format := prefillFormats[i%len(prefillFormats)]
	if i%2 == 0 && !strings.Contains(format, chunks) {
		return "--phased --graph --copy-out" + format
	}
	return gpuPaths[i%len(gpuPaths)] + format
}

func TestPrefillConformanceOnTheSimulator(t *testing.T) {
	for i, c := range conformanceCases(t) {
		c.replay(t, epbenchSim(t), 4-i%4, "--device cuda-sim "+prefillOnGPU(i))
	}
}

func TestConformanceOnTheSimulator(t *testing.T) {
	for i, c := range conformanceCases(t) {
		c.replay(t, epbenchSim(t), 4-i%4, "--device cuda-sim "+replayPaths[i%len(replayPaths)]+" "+formats[i%len(formats)])
	}
}
