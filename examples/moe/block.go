package main

import (
	"cmp"
	"math"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
)

// linear is a weight matrix kept as [inputs, outputs], the transpose of a checkpoint's.
//
// That makes a row's result independent of the other rows, and so of the number of ranks: gonum then adds
// each output's terms one by one, in order. With a transposed operand it takes dot products instead, and
// groups their terms by the number of rows and by the alignment of the memory.
type linear blas32.General

func newLinear(weights []float32, outputs, inputs int) linear {
	l := linear{Rows: inputs, Cols: outputs, Stride: outputs, Data: make([]float32, len(weights))}
	for i, weight := range weights {
		l.Data[i%inputs*outputs+i/inputs] = weight
	}
	return l
}

func (l linear) apply(x []float32) []float32 {
	rows := len(x) / l.Rows
	y := blas32.General{Rows: rows, Cols: l.Cols, Stride: l.Cols, Data: make([]float32, rows*l.Cols)}
	blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, blas32.General{Rows: rows, Cols: l.Rows, Stride: l.Rows, Data: x}, blas32.General(l), 0, y)
	return y.Data
}

// expert is a gated MLP: down(silu(gate(x)) * up(x)).
type expert struct{ gate, up, down linear }

// run takes and gives rows of BF16.
func (e expert) run(out, in []uint16) {
	x := convert(in, fromBF16)
	inner := e.up.apply(x)
	for i, gate := range e.gate.apply(x) {
		inner[i] *= gate / float32(1+math.Exp(-float64(gate)))
	}
	for i, value := range e.down.apply(inner) {
		out[i] = toBF16(value)
	}
}

// router gives each token its topK likeliest experts under a softmax.
type router struct {
	gate      linear
	topK      int
	normalize bool // whether the chosen weights add up to 1, and not those of all experts
}

func (r router) route(x []float32) (ids []int32, weights []float32) {
	order := make([]int32, r.gate.Cols)
	for logits := range slices.Chunk(r.gate.apply(x), len(order)) {
		for i := range order {
			order[i] = int32(i)
		}
		slices.SortStableFunc(order, func(a, b int32) int { return cmp.Compare(logits[b], logits[a]) })
		odds := func(id int32) float64 { return math.Exp(float64(logits[id]) - float64(logits[order[0]])) }

		chosen, rivals, total := order[:r.topK], order, 0.0
		if r.normalize {
			rivals = chosen
		}
		for _, id := range rivals {
			total += odds(id)
		}
		for _, id := range chosen {
			ids, weights = append(ids, id), append(weights, float32(odds(id)/total))
		}
	}
	return ids, weights
}
