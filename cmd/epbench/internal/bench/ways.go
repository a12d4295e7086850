package bench

import (
	"fmt"
	"slices"
)

// way is a way with its reason, and the ordered pairs of ranks that have both.
type way struct {
	Name, Reason string
	From, To     int // the first pair
	Pairs        int
}

// ways has each way and reason once, so that a large job has few notes.
type ways []way

func (all *ways) add(w way) {
	if i := slices.IndexFunc(*all, func(other way) bool { return other.Name == w.Name && other.Reason == w.Reason }); i >= 0 {
		(*all)[i].Pairs += w.Pairs
	} else {
		*all = append(*all, w)
	}
}

func (all ways) notes() (notes []string) {
	for _, w := range all {
		others := ""
		if w.Pairs > 1 {
			others = fmt.Sprintf(" (and in %s)", Count(w.Pairs-1, "other pair"))
		}
		notes = append(notes, fmt.Sprintf("the way from rank %d to rank %d%s is %s: %s", w.From, w.To, others, w.Name, w.Reason))
	}
	return notes
}
