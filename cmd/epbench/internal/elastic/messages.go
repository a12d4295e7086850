// Package elastic runs a layer on ranks that join, leave and fail, and verifies every step that any of them takes.
//
// A [Cluster] is the parent's side: it starts ranks, changes the group between steps, and has it serve for a
// [Stint], during which the caller may kill, stop or cut off the ranks that it has named as doomed. The ranks
// come in through ep.Join and change the group through ep.Member.Sync. Within a stint they only agree, so that
// steps without a rank are verified too. [Run] plays a plan on a cluster.
package elastic

import (
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
)

// Config is what all ranks of a cluster share.
type Config struct {
	Setup           harness.Setup // with a Store the ranks meet there, and otherwise in a directory of their own
	Workload        bench.Workload
	MaxRanks        int
	MaxLocalExperts int
	Replicas, Spare int // the MinReplicas and Spare of ep.JoinConfig
}

// Stint is a run of steps under one placement.
type Stint struct {
	// Steps is how many to take. With doomed ranks they count from the agreement that leaves all of those out.
	Steps int
	// Doomed are the ranks that the caller will fail. Losing any other is an error.
	Doomed []int
	// Each doomed rank sends Cue when it passes the point At, having taken After steps.
	After int
	At    layer.Point
	// Timeout replaces the setup's during these steps, unless it is zero.
	Timeout time.Duration
}

// Kind says what an Event is.
type Kind int

// The kinds of event.
const (
	done   Kind = iota // with an order
	Cue                // a doomed rank is in the middle of traffic
	Failed             // a step has returned a new failure
	Agreed             // Agree has returned
)

// Event is news from a rank during a stint.
type Event struct {
	Kind Kind
	Rank int
	Time time.Time
}

// Account is one rank's stint.
type Account struct {
	Round     int           // the next one
	Steps     int           // taken and verified, repeats included
	Repeated  int           // steps that agreements called for again
	Stall     time.Duration // the longest step, with the agreement that followed it
	LostSlots int           // in the last step
	// Agreements has the ranks that each one left.
	Agreements [][]int
	// Dropped says that Agree returned channels.ErrDropped.
	Dropped bool
	// Ways says how rows get to each active peer.
	Ways map[int]string
}

// greeting is a rank's first message. It answers once it has joined the group, or has started it with the founders.
type greeting struct {
	Config    Config
	Founders  []int
	LocalRank int
}

// order is any later message. At most one of its fields is set.
type order struct {
	Regroup *regroup
	Serve   *serve
	Rejoin  bool // for a rank that was parted from the others
	Probe   bool
}

type regroup struct {
	Leavers   []int
	Rebalance bool
	// Agree is for after steps that lost slots, so that the round stands in spite of them.
	Agree bool
}

type serve struct {
	Stint
	Round int // of the first step
}

type answer struct {
	Event
	Wrong           string
	Active, Waiting []int // the ranks of its group, and those that are ready to join it
	Gained          int   // replicas that it holds now, and did not before the order
	Account         Account
	Platform        bench.Platform
	Vitals          Vitals
}
