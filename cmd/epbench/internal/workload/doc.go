// Package workload supplies what a benchmark runs: a model's shape, a routing of tokens to
// experts, the tokens themselves, and plans by which ranks come and go.
//
// Whatever is generated depends on a [Key] alone, so any rank can work out what any other sent.
// Text files may be UTF-8 or UTF-16, with any line ending. Every error is one of bad input, and
// names the file and the place in it.
package workload

// The limits of a group, which files are held to before anything is sized by them.
const (
	maxHidden  = 65536
	maxTopK    = 64
	maxExperts = 32767
	maxRanks   = 1024
)
