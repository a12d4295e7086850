package reference

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/dtype"
	"github.com/epmesh/epmesh/internal/safetensors"
)

const conformanceDir = "../../tests/testdata/conformance"

func elements[E any](t *testing.T, f *safetensors.File, name string) []E {
	tensor, err := f.Read(name)
	require.NoError(t, err)
	values := make([]E, len(tensor.Data)/tensor.Type.Size())
	_, err = binary.Decode(tensor.Data, binary.LittleEndian, values)
	require.NoError(t, err)
	return values
}

func widened[E int16 | int32](ids []E) (wide []int64) {
	for _, id := range ids {
		wide = append(wide, int64(id))
	}
	return wide
}

func loadCase(t *testing.T, name string) Layer {
	f, err := safetensors.Open(filepath.Join(conformanceDir, name+".safetensors"))
	require.NoError(t, err)
	defer f.Close()
	x, _ := f.Lookup("x")
	ids, _ := f.Lookup("topk_idx")
	layer := Layer{
		Hidden: x.Shape[1], TopK: ids.Shape[1], Element: x.Type, X: elements[uint16](t, f, "x"),
		Weights: elements[float32](t, f, "topk_weights"), Gains: elements[float32](t, f, "expert_gain"),
	}
	switch ids.Type {
	case dtype.I16:
		layer.IDs = widened(elements[int16](t, f, "topk_idx"))
	case dtype.I32, dtype.U32:
		layer.IDs = widened(elements[int32](t, f, "topk_idx"))
	default:
		layer.IDs = elements[int64](t, f, "topk_idx")
	}
	return layer
}

func digest(t *testing.T, values any) string {
	hash := sha256.New()
	require.NoError(t, binary.Write(hash, binary.LittleEndian, values))
	return hex.EncodeToString(hash.Sum(nil))
}

// digests are those of one case on one wire. The maps of combined go by the ranks of the local combine.
type digests struct {
	Exact      map[string]string
	Local      map[int]string
	CombineFP8 map[int]string `json:"fp8_combine"` // 0 is the exact combine
}

var wires = map[string]Wire{"bf16": Plain, "fp8": FP8, "fp8-pow2": FP8Pow2}

func loadExpected(t *testing.T) (expected map[string]map[string]digests) {
	text, err := os.ReadFile(filepath.Join(conformanceDir, "expected.json"))
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &expected))
	require.NotEmpty(t, expected)
	return expected
}

// combinedOn returns the result of the local combine on so many ranks, or with none, of the exact one.
func combinedOn(t *testing.T, layer Layer, ranks int) []uint16 {
	if ranks > 0 {
		layer.Owners = DefaultOwners(len(layer.Gains), ranks)
	}
	combined, err := layer.Combined()
	require.NoError(t, err)
	return combined
}

func TestReplayMatchesPyTorchToTheBit(t *testing.T) {
	for name, digests := range loadExpected(t) {
		for wireName, wire := range wires {
			t.Run(name+"/"+wireName, func(t *testing.T) {
				layer, want := loadCase(t, name), digests[wireName]
				layer.Wire = wire
				result, err := layer.Replay()
				require.NoError(t, err)
				got := map[string]string{
					"combined": digest(t, result.Combined), "recv_count": digest(t, result.RecvCount),
					"recv_x": digest(t, result.RecvX), "recv_token": digest(t, result.RecvToken),
				}
				if wire != Plain {
					got["recv_scale"] = digest(t, result.RecvScale)
				}
				assert.Equal(t, want.Exact, got)

				require.NotEmpty(t, want.Local)
				for ranks, want := range want.Local {
					assert.Equal(t, want, digest(t, combinedOn(t, layer, ranks)), "local on %d ranks", ranks)
				}

				layer.CombineFP8 = true
				require.NotEmpty(t, want.CombineFP8)
				for ranks, want := range want.CombineFP8 {
					assert.Equal(t, want, digest(t, combinedOn(t, layer, ranks)), "FP8 combine on %d ranks", ranks)
				}
			})
		}
	}
}

// The error is the relative L2 distance from the same combine in BF16. With -v, the test logs each case's.
func TestTheFP8CombineErrsByAtMostFivePercent(t *testing.T) {
	for name := range loadExpected(t) {
		layer := loadCase(t, name)
		if len(layer.X) == 0 {
			continue
		}
		var percents []float64
		for _, layer.Wire = range wires {
			for ranks := range 5 {
				quantised := layer
				quantised.CombineFP8 = true
				got := combinedOn(t, quantised, ranks)
				var distance, length float64
				for i, bits := range combinedOn(t, layer, ranks) {
					want := float64(dtype.FromBF16(bits))
					distance, length = math.Hypot(distance, float64(dtype.FromBF16(got[i]))-want), math.Hypot(length, want)
				}
				percents = append(percents, 100*distance/length)
			}
		}
		t.Logf("%s: %.3f%% to %.3f%%", name, slices.Min(percents), slices.Max(percents))
		assert.Positive(t, slices.Max(percents), name)
		assert.Less(t, slices.Max(percents), 5.0, name)
	}
}

func TestAnF16LayerAddsEachTokensAddend(t *testing.T) {
	combined, err := Layer{
		Hidden: 1, TopK: 1, Element: dtype.F16, X: rowOf(dtype.F16, 1025, 3), Addend: rowOf(dtype.F16, 2, 5),
		IDs: []int64{0, -1}, Weights: []float32{0.5, 9}, Gains: []float32{2},
	}.Combined()
	require.NoError(t, err)
	assert.Equal(t, rowOf(dtype.F16, 1027, 5), combined)
}

func TestAMalformedLayerIsRefused(t *testing.T) {
	for cause, spoil := range map[string]func(*Layer){
		"Hidden is 0":                               func(l *Layer) { l.Hidden = 0 },
		"Weights has 0 elements":                    func(l *Layer) { l.Weights = nil },
		"Owners has 1 elements":                     func(l *Layer) { l.Owners = []int{0} },
		"token 0, slot 1: expert 8 is outside 0..7": func(l *Layer) { l.IDs[1] = 8 },
		"expert -2 is outside":                      func(l *Layer) { l.IDs[0] = -2 },
	} {
		layer := loadCase(t, "one-token")
		spoil(&layer)
		_, err := layer.Replay()
		assert.ErrorContains(t, err, cause)
	}
}

func BenchmarkCombined4096Tokens(b *testing.B) {
	layer := Layer{Hidden: 7168, TopK: 8, Element: dtype.BF16, Wire: FP8, Gains: []float32{0.3, -1.7}}
	for range 4096 * layer.Hidden {
		layer.X = append(layer.X, dtype.ToBF16(float32(rand.NormFloat64())))
	}
	for range 4096 * layer.TopK {
		layer.IDs, layer.Weights = append(layer.IDs, rand.Int64N(2)), append(layer.Weights, rand.Float32())
	}
	for b.Loop() {
		_, err := layer.Combined()
		require.NoError(b, err)
	}
}
