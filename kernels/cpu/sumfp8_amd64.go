package cpu

func sumFP8Best(dst []uint16, rows []*byte, scalesAt int, weights []float32, addend *uint16, f16 bool) {
	done := 0
	for whole := dst[:len(dst)&^(sumStep-1)]; activeISA != isaGo && done < len(whole); {
		switch wide := activeISA == isaAVX512; {
		case wide && f16:
			done = sumFP8F16AVX512(whole, rows, scalesAt, weights, addend, done)
		case wide:
			done = sumFP8BF16AVX512(whole, rows, scalesAt, weights, addend, done)
		case f16:
			done = sumFP8F16AVX2(whole, rows, scalesAt, weights, addend, done)
		default:
			done = sumFP8BF16AVX2(whole, rows, scalesAt, weights, addend, done)
		}
		if done < len(whole) {
			sumFP8Go(dst[:done+sumStep], rows, scalesAt, weights, addend, done, f16)
			done += sumStep
		}
	}
	sumFP8Go(dst, rows, scalesAt, weights, addend, done, f16)
}
