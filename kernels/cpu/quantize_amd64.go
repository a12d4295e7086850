package cpu

func quantizeBest(codes []byte, scales []float32, row []uint16, next *uint16, f16, pow2 bool) {
	if activeISA == isaGo {
		quantizeGo(codes, scales, row, f16, pow2)
		return
	}
	whole := len(row) / quantizeBlock
	quantizeBlocks(codes, scales[:whole], row, next, f16, pow2)
	if done := whole * quantizeBlock; done < len(row) {
		// Padding with zeros leaves the block's scale as it is.
		var values [quantizeBlock]uint16
		var padded [quantizeBlock]byte
		copy(values[:], row[done:])
		quantizeBlocks(padded[:], scales[whole:], values[:], nil, f16, pow2)
		copy(codes[done:], padded[:])
	}
}

func quantizeBlocks(codes []byte, scales []float32, row []uint16, next *uint16, f16, pow2 bool) {
	switch wide := activeISA == isaAVX512; {
	case wide && f16:
		quantizeF16AVX512(codes, scales, row, next, pow2)
	case wide:
		quantizeBF16AVX512(codes, scales, row, next, pow2)
	case f16:
		quantizeF16AVX2(codes, scales, row, next, pow2)
	default:
		quantizeBF16AVX2(codes, scales, row, next, pow2)
	}
}
