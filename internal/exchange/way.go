package exchange

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/internal/mesh"
)

// The way of a peer that reads a device window in place, and what is added to the link's way for any other.
const (
	wayDevice = "device"
	wayDirect = "-direct"
	wayStaged = "-staged"
)

// CheckWays refuses a name that no way has.
func CheckWays(names []string) error {
	known := []string{
		"shm", "tcp", "rma", "inproc", wayDevice, "rma" + wayDirect, "inproc" + wayDirect,
		"shm" + wayStaged, "tcp" + wayStaged, "rma" + wayStaged, "inproc" + wayStaged,
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return fmt.Errorf("%q is no way: choose from %s", name, strings.Join(known, ", "))
		}
	}
	return nil
}

// cause is one part of the reason for a way. Its text calls the peer "it".
type cause struct {
	Text string
	// Fallback says that a faster way should have worked and did not, so somebody ought to look.
	Fallback bool `json:",omitempty"`
}

// way is how rows get to a peer, and why.
type way struct {
	Name   string
	Causes []cause
	// OnTrial says that the name has yet to be ended, as direct or staged, by the peer's verdict.
	OnTrial bool `json:",omitempty"`
}

// conclude takes the verdict of the rank that receives.
func (w *way) conclude(v verdict) {
	switch {
	case w.OnTrial && v.Failure == "":
		w.Name += wayDirect
		w.because(cause{Text: "a probe from this rank's GPU has arrived whole"})
	case w.OnTrial:
		w.Name += wayStaged
		w.because(cause{v.Failure + gpuDirectRemedy, true})
	}
	w.because(v.Inbox)
}

func (w *way) because(c cause) {
	if c.Text != "" {
		w.Causes = append(w.Causes, c)
	}
}

func (w *way) reason() string {
	texts := make([]string, len(w.Causes))
	for i, c := range w.Causes {
		texts[i] = c.Text
	}
	return strings.Join(texts, "; ")
}

// linkWay is the way from a window in host memory.
func (h *handshake) linkWay(answer *greeting) way {
	switch l := h.peer.Link; {
	case h.maps:
		return way{Name: l.Way(), Causes: []cause{{Text: l.Reason()}}}
	case h.theirInboxes != nil:
		return way{Name: l.CopyWay(), Causes: []cause{{Text: "it cannot map this rank's memory, and says of this rank: " + answer.Unmapped, Fallback: true}}}
	default:
		return way{Name: l.CopyWay(), Causes: []cause{{Text: l.Reason()}}}
	}
}

// check refuses a way that its rank does not accept.
func (w *way) check(from, to int, accepted []string) error {
	if len(accepted) == 0 || slices.Contains(accepted, w.Name) {
		return nil
	}
	return mesh.Explain(mesh.ErrMismatch, "rank %d accepts only the way %s, but its way to rank %d would be %s: %s",
		from, strings.Join(accepted, " or "), to, w.Name, w.reason())
}

// concludeWays settles and checks both directions. A rank that left that to its peer would fail on memory that the peer has
// freed, before it heard why.
func (h *handshake) concludeWays(last *greeting) error {
	g, p := h.g, h.session
	p.way.conclude(last.Verdict)
	last.Way.conclude(h.verdict)
	return cmp.Or(p.way.check(g.Rank, p.Rank, g.config.Ways), last.Way.check(p.Rank, g.Rank, last.Ways))
}

func (p *Session) logWay() {
	level, message := slog.LevelInfo, "chose a way"
	if slices.ContainsFunc(p.way.Causes, func(c cause) bool { return c.Fallback }) {
		level, message = slog.LevelWarn, "fell back to a slower way"
	}
	p.g.mesh.Logger().Log(context.Background(), level, message, "peer", p.Rank, "way", p.way.Name, "why", p.way.reason())
}
