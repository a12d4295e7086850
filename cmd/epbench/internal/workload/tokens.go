package workload

import "math/rand/v2"

// Key names one rank's batch in one round of a run.
type Key struct {
	Seed        uint64
	Rank, Round int
}

// Each use of a key draws from a stream of its own.
const (
	forRows = iota
	forCount
	forIDs
	forWeights
	forPopularity
)

const golden = 0x9e3779b97f4a7c15

// mix is the output function of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func (k Key) hash(use, index int) uint64 {
	h := mix(k.Seed + golden)
	for _, part := range [...]int{k.Rank, k.Round, use, index} {
		h = mix(h + golden + uint64(part))
	}
	return h
}

func (k Key) random(use int) *rand.Rand { return rand.New(rand.NewPCG(k.hash(use, 0), k.hash(use, 1))) }

// Row fills row with the BF16 values of one token. They are finite, of either sign, and from
// 2^-10 to 2^5 in magnitude. Their range changes every 128 values, so that FP8 scales differ.
func (k Key) Row(row []uint16, token int) {
	const (
		block       = 128
		perWord     = 0x0001_0001_0001_0001 // four values to a word
		randomBits  = 0x83ff * perWord      // the sign, three bits of exponent and the fraction
		minExponent = 127 - 10
	)
	state := k.hash(forRows, token)
	var exponents uint64
	for i := 0; i < len(row); i += 4 {
		if i%block == 0 {
			exponents = (minExponent + mix(^state)%8) << 7 * perWord
		}
		state += golden
		word := mix(state)&randomBits + exponents
		if rest := row[i:]; len(rest) >= 4 {
			rest[0], rest[1], rest[2], rest[3] = uint16(word), uint16(word>>16), uint16(word>>32), uint16(word>>48)
		} else {
			for j := range rest {
				rest[j] = uint16(word >> (16 * j))
			}
		}
	}
}

// UnevenTokens returns a token count from 0 to most. Rank 0 always has most, so that a round
// with it is never empty.
func (k Key) UnevenTokens(most int) int {
	if k.Rank == 0 || most <= 0 {
		return max(most, 0)
	}
	return int(k.hash(forCount, 0) % (uint64(most) + 1))
}
