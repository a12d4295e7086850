package cpu

import (
	"math"
	"slices"
)

// sumStep is the number of values that the vector routines take at a time.
const sumStep = 64

func sumBest(dst []uint16, rows []*uint16, weights []float32, f16 bool) {
	whole := dst[:len(dst)&^(sumStep-1)]
	switch wide := activeISA == isaAVX512; {
	case activeISA == isaGo, len(whole) == 0, slices.ContainsFunc(weights, isNaNWeight):
		whole = nil
	case wide && f16:
		sumF16AVX512(whole, rows, weights)
	case wide:
		sumBF16AVX512(whole, rows, weights)
	case f16:
		sumF16AVX2(whole, rows, weights)
	default:
		sumBF16AVX2(whole, rows, weights)
	}
	sumGo(dst, rows, weights, len(whole), f16)
}

func isNaNWeight(weight float32) bool { return math.IsNaN(float64(weight)) }
