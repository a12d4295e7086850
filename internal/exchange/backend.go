package exchange

import (
	"time"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
)

// backend is what differs between a group whose steps run on the calling goroutine and one whose kernels
// signal and wait by themselves. Open chooses it.
type backend interface {
	start(dispatch, combine Operation)
	// finish waits for the steps that have been enqueued, and close frees what is left after the sessions.
	finish() error
	close()

	// These add the device's part to the stages of a handshake.
	offer(*handshake, *greeting) error
	reach(h *handshake, offer, answer *greeting)
	settle(h *handshake, answer *greeting)
	chooseWay(*handshake)
	install(*handshake) error

	// These are the device's part in a self-test. splitTrial opens the trial inbox with its rows in device memory,
	// if it can. directSource returns the device window, if the link can send from that and there is a test.
	splitTrial(*handshake)
	directSource(h *handshake, tested bool) link.Region
	checkProbe(address uintptr) error

	// mask is for after a session has ended on the host. masked reports whether a kernel has ended it.
	mask(*Session) error
	masked(*Session) bool
	// afterMask may free the memory of ended sessions.
	afterMask()

	// catchUp brings the sessions up to date with what kernels have done.
	catchUp()
	// wake is for when the proxy may have something to do, and beforeHostWait for a wait between steps.
	wake()
	beforeHostWait()
	// release hands the channels to their background thread.
	release()

	writeActive(to device.Memory, stream uintptr) error
	status() (report *Report, refusal error)
	// forgetFaults drops what kernels have said of ranks.
	forgetFaults()
	progress() (device.Progress, error)
	setProgress(device.Progress) error

	// Any goroutine may call these two. The time that the host itself has waited is not included.
	steps() (uint64, error)
	waited() ([]time.Duration, error)
}

type cpuBackend struct{ g *Group }

func newCPUBackend(g *Group) cpuBackend {
	l := g.Layout
	inbox := g.Engine.Private().Host[l.OwnInbox:][:l.InboxBytes]
	g.Peers[g.Rank] = Peer{Active: true, Inbox: inbox, TheirInbox: inbox, Rows: g.region.Bytes(), View: l.WindowView(g.Rank, g.Rank)}
	return cpuBackend{g}
}

func (cpuBackend) start(_, _ Operation)               {}
func (cpuBackend) finish() error                      { return nil }
func (cpuBackend) close()                             {}
func (cpuBackend) offer(*handshake, *greeting) error  { return nil }
func (cpuBackend) reach(_ *handshake, _, _ *greeting) {}
func (cpuBackend) settle(*handshake, *greeting)       {}
func (cpuBackend) chooseWay(*handshake)               {}
func (cpuBackend) install(*handshake) error           { return nil }
func (cpuBackend) mask(*Session) error                { return nil }
func (cpuBackend) masked(*Session) bool               { return false }
func (cpuBackend) catchUp()                           {}
func (cpuBackend) wake()                              {}
func (cpuBackend) beforeHostWait()                    {}
func (cpuBackend) status() (*Report, error)           { return nil, nil }
func (cpuBackend) forgetFaults()                      {}

func (cpuBackend) splitTrial(*handshake)                     {}
func (cpuBackend) directSource(*handshake, bool) link.Region { return nil }
func (cpuBackend) checkProbe(uintptr) error                  { return nil }

func (b cpuBackend) afterMask()             { b.g.releaseRetired(b.g.flush) }
func (b cpuBackend) release()               { b.g.driver.Release() }
func (b cpuBackend) steps() (uint64, error) { return b.g.steps.Load(), nil }

func (b cpuBackend) waited() ([]time.Duration, error) {
	return make([]time.Duration, b.g.Layout.Ranks), nil
}

func (b cpuBackend) writeActive(to device.Memory, _ uintptr) error {
	active := wire.Slice[int32](to.Host, 0, len(b.g.Peers))
	for rank := range active {
		if active[rank] = 0; b.g.Peers[rank].Active {
			active[rank] = 1
		}
	}
	return nil
}

func (b cpuBackend) progress() (device.Progress, error) {
	return device.Progress{Steps: b.g.steps.Load(), FailedStep: b.g.failedStep}, nil
}

func (b cpuBackend) setProgress(p device.Progress) error {
	b.g.steps.Store(p.Steps)
	b.g.failedStep = p.FailedStep
	return nil
}
