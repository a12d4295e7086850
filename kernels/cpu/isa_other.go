//go:build !amd64

package cpu

func bestISA() instructionSet { return isaGo }

func quantizeBest(codes []byte, scales []float32, row []uint16, _ *uint16, f16, pow2 bool) {
	quantizeGo(codes, scales, row, f16, pow2)
}

func sumBest(dst []uint16, rows []*uint16, weights []float32, f16 bool) {
	sumGo(dst, rows, weights, 0, f16)
}

func sumFP8Best(dst []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, f16 bool) {
	sumFP8Go(dst, rows, scalesAt, weights, addend, 0, f16)
}

func scatterBest(dsts []*byte, src []byte, _ bool) { scatterGo(dsts, src, 0) }

func storeFence() {}
