package membership

import (
	"iter"
	"math/bits"
	"slices"
)

// set has one bit for each rank. It is its own encoding, so a vote is read without copying.
// Sets of one group have one length, except that nil is empty too.
type set []byte

func setBytes(ranks int) int { return (ranks + 7) / 8 }

func (s set) has(rank int) bool { return s != nil && s[rank/8]&(1<<(rank%8)) != 0 }
func (s set) add(rank int)      { s[rank/8] |= 1 << (rank % 8) }
func (s set) remove(rank int)   { s[rank/8] &^= 1 << (rank % 8) }
func (s set) list() []int       { return slices.Collect(s.all()) }

func (s set) count() (n int) {
	for _, b := range s {
		n += bits.OnesCount8(b)
	}
	return n
}

// all yields the ranks in order. The loop may remove the rank that it has been given.
func (s set) all() iter.Seq[int] { return s.without(nil) }

// without yields the ranks that are not in other.
func (s set) without(other set) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i, b := range s {
			if other != nil {
				b &^= other[i]
			}
			for ; b != 0; b &= b - 1 {
				if !yield(8*i + bits.TrailingZeros8(b)) {
					return
				}
			}
		}
	}
}
