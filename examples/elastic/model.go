package main

import (
	"context"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep"
)

// The shape of the model.
const layers, experts, topK, hidden = 3, 24, 4, 64

// model holds this rank's experts. Each is one matrix, and the checkpoint is a random number generator.
type model struct {
	matrices [layers]map[int][]float32
	local    [layers][]int
}

func newModel() *model {
	m := &model{}
	for layer := range m.matrices {
		m.matrices[layer] = map[int][]float32{}
	}
	return m
}

// matrix makes room for an expert that has none.
func (m *model) matrix(layer, expert int) []float32 {
	if m.matrices[layer][expert] == nil {
		m.matrices[layer][expert] = make([]float32, hidden*hidden)
	}
	return m.matrices[layer][expert]
}

func (m *model) weights(layer, expert int) ([]p2p.Buffer, error) {
	return []p2p.Buffer{p2p.Host(ep.Data[byte](ep.Host(ep.F32, m.matrix(layer, expert))))}, nil
}

func (m *model) load(_ context.Context, layer, expert int) error {
	random, matrix := rand.New(rand.NewPCG(uint64(layer), uint64(expert))), m.matrix(layer, expert)
	for i := range matrix {
		matrix[i] = random.Float32() - 0.5
	}
	return nil
}

func (m *model) keep(layer int, local []int) error {
	m.local[layer] = local
	maps.DeleteFunc(m.matrices[layer], func(expert int, _ []float32) bool { return !slices.Contains(local, expert) })
	return nil
}

// runExperts gives a row the same bits whichever rows are beside it, as a repeated round needs.
func (m *model) runExperts(layer int, step ep.Step) {
	in, out, offsets := ep.Data[uint16](step.In()), ep.Data[uint16](step.Out()), ep.Data[int32](step.Offsets())
	for i, count := range ep.Data[int32](step.Counts()) {
		matrix := m.matrices[layer][m.local[layer][i]]
		for row := int(offsets[i]); row < int(offsets[i]+count); row++ {
			for j := range hidden {
				var sum float32
				for k, value := range in[row*hidden:][:hidden] {
					sum += matrix[j*hidden+k] * widen(value)
				}
				out[row*hidden+j] = narrow(sum)
			}
		}
	}
}

// route follows from each row's first values. It favours a few experts, and others in each layer.
func route(layer int, x []uint16) (ids []int32, weights []float32) {
	for row := range slices.Chunk(x, hidden) {
		for slot := range topK {
			draw := int(row[slot] % 128)
			ids = append(ids, int32((draw*draw*experts/(128*128)+7*layer)%experts))
			weights = append(weights, 1/float32(2+slot))
		}
	}
	return ids, weights
}

// embed returns a row for each of some consecutive prompts.
func embed(firstPrompt, rows int) (x []uint16) {
	for row := range rows {
		random := rand.New(rand.NewPCG(layers, uint64(firstPrompt+row)))
		for range hidden {
			x = append(x, narrow(random.Float32()-0.5))
		}
	}
	return x
}

// normalize scales each row to a largest magnitude of 1.
func normalize(x []uint16) {
	for row := range slices.Chunk(x, hidden) {
		var largest float32
		for _, value := range row {
			largest = max(largest, widen(value), -widen(value))
		}
		for i, value := range row {
			row[i] = narrow(widen(value) / largest)
		}
	}
}

func widen(value uint16) float32  { return math.Float32frombits(uint32(value) << 16) }
func narrow(value float32) uint16 { return uint16(math.Float32bits(value) >> 16) }
