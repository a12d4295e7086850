package workload

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
)

// certain is a probability of one, in the fixed point that keeps sampling exact.
const certain = 1 << 32

// logNormal draws whole numbers, which hides the last bit of Exp: it differs between processors.
func logNormal(n int, random *rand.Rand) []float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = math.Ceil(1000 * math.Exp(random.NormFloat64()))
	}
	return values
}

// chance is the probability that a token names an expert.
type chance struct {
	expert int32
	width  int64
}

// chances scales popularity to sum to topK. What an expert has beyond certainty goes to the
// others. At least topK experts must have some popularity.
func chances(popularity []float64, topK int) []chance {
	all := make([]chance, len(popularity))
	for expert := range all {
		all[expert].expert = int32(expert)
	}
	slices.SortFunc(all, func(a, b chance) int {
		return cmp.Or(cmp.Compare(popularity[a.expert], popularity[b.expert]), int(a.expert-b.expert))
	})
	upTo, sum := make([]float64, len(all)), 0.0
	for i, c := range all {
		sum += popularity[c.expert]
		upTo[i] = sum
	}
	left := int64(topK) * certain
	for i := len(all) - 1; i >= 0 && upTo[i] > 0; i-- {
		all[i].width = min(certain, int64(popularity[all[i].expert]/upTo[i]*float64(left)))
		left -= all[i].width
	}
	return all
}

// drawIDs samples systematically: it lays the chances end to end in random order, and picks
// topK points a whole certainty apart. No expert is hit twice, and each is hit as often as its
// chance says, whereas drawing one by one and rejecting repeats would flatten the hot experts.
func drawIDs(ids []int32, topK int, popularity []float64, random *rand.Rand) {
	line := chances(popularity, topK)
	ends := make([]int64, len(line))
	tokensPerShuffle := 1 + len(line)/64 // keeps the cost of a token level as experts grow
	for token := range len(ids) / topK {
		if token%tokensPerShuffle == 0 {
			random.Shuffle(len(line), func(i, j int) { line[i], line[j] = line[j], line[i] })
			var end int64
			for i, c := range line {
				end += c.width
				ends[i] = end
			}
		}
		// Rounding may leave the line a little short.
		start := random.Int64N(ends[len(ends)-1] - int64(topK-1)*certain)
		for slot := range topK {
			i, _ := slices.BinarySearch(ends, start+int64(slot)*certain+1)
			ids[token*topK+slot] = line[i].expert
		}
	}
}

func drawWeights(weights []float32, topK int, random *rand.Rand) {
	for token := range slices.Chunk(weights, topK) {
		sum := 0
		for slot := range token {
			part := 1<<12 + random.IntN(1<<16)
			token[slot] = float32(part)
			sum += part
		}
		for slot := range token {
			token[slot] /= float32(sum)
		}
	}
}
