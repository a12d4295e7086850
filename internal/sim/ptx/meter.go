package ptx

import "sort"

// Range is the addresses from Start up to, but not including, End.
type Range struct{ Start, End uint64 }

// Ranges are in ascending order. Two of them are either the same or apart.
type Ranges []Range

// Contain reports whether the address lies in one of the ranges.
func (r Ranges) Contain(address uint64) bool {
	i := sort.Search(len(r), func(i int) bool { return r[i].End > address })
	return i < len(r) && r[i].Start <= address
}

// Meter counts a launch's accesses to some ranges of global memory. Each thread counts for itself, also where a
// GPU would serve a warp with one transaction. An atom both reads and writes, and a red only writes.
type Meter struct {
	Ranges                  Ranges
	ReadBytes, WrittenBytes uint64
	Polls                   uint64 // loads that are acquire, relaxed or volatile; their bytes are in ReadBytes
}

func (m *Meter) count(w *warp, in *instr, mask uint32) {
	a := &in.access
	if a.size == 0 || a.space == sharedSpace || a.space == paramSpace {
		return
	}
	var threads uint64
	for base := w.row(&in.src[0]); mask != 0; mask &= mask - 1 {
		if m.Ranges.Contain(a.address(base[firstLane(mask)])) {
			threads++
		}
	}
	if a.loads {
		m.ReadBytes += threads * a.size
	}
	if a.writes {
		m.WrittenBytes += threads * a.size
	} else if a.strong {
		m.Polls += threads
	}
}
