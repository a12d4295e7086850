package exchange

import (
	"encoding/json"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/internal/membership"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/internal/wire"
	"github.com/epmesh/epmesh/kernels/cpu"
)

// twoGroups returns the groups of two connected ranks, which have not activated each other.
func twoGroups(t *testing.T, copies bool) [2]*Group {
	var groups [2]*Group
	var errs [2]error
	var both sync.WaitGroup
	network, store := &inproc.Network{Copy: copies}, rendezvous.Memory()
	layout := wire.NewLayout(wire.Shape{Ranks: 2, Experts: 4, TopK: 2, Hidden: 8, MaxTokens: 4, MaxLocal: 2, Areas: 2, Alignment: 1})
	for rank := range 2 {
		driver, err := network.NewDriver(link.Options{Rank: rank})
		require.NoError(t, err)
		both.Go(func() {
			opened, err := mesh.Open(t.Context(), mesh.Config{
				Rank: rank, MaxRanks: 2, Members: []int{0, 1}, Store: store, Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler),
			}, driver)
			if errs[rank] = err; err == nil {
				t.Cleanup(opened.Close)
				groups[rank], errs[rank] = Open(opened, Config{Layout: layout, NewEngine: cpu.Device{}.NewEngine, Stop: func() { _, _ = groups[rank].Close(), groups[rank].Free() }})
			}
		})
	}
	both.Wait()
	require.Equal(t, [2]error{}, errs)
	return groups
}

// Whatever a peer offers and answers, it ends up either active or at fault. Regions are numbered from 3.
func FuzzGreeting(f *testing.F) {
	for _, window := range []string{"3", "4", "5", "6", "none"} {
		for _, at := range []int{0, -256, 8, 1 << 40} {
			host := memoryOffer{Window: []byte(window), Inboxes: []byte("6"), InboxAt: at}
			f.Add(mesh.Encode(greeting{MaxLocal: 2, Host: host}), mesh.Encode(greeting{Maps: true, Import: importing{Handle: "file descriptor"}}), []byte("{}"), false)
			f.Add(mesh.Encode(greeting{MaxLocal: 4, Host: host}), []byte("{}"), mesh.Encode(greeting{Inbox: []byte(window)}), at == 0)
		}
	}
	f.Add([]byte(`{"MaxLocal":-1}`), []byte("null"), []byte("null"), true)
	f.Add([]byte(`{"MaxLocal":1}`), []byte(`{"Refusal":"no"}`), []byte("{}"), true)
	f.Add([]byte("["), []byte{}, []byte{}, false)
	f.Fuzz(func(t *testing.T, offer, answer, inbox []byte, copies bool) {
		g := twoGroups(t, copies)[0]
		m := g.members
		m.conns[1], m.candidates = g.mesh.Peer(1), map[int]*candidate{}
		m.Offer(1)
		for round, payload := range [][]byte{offer, answer, inbox} {
			if _, err := m.Accept(1, membership.Round(round), 7, payload); err != nil {
				m.Discard(1, err)
				break
			}
		}
		require.NoError(t, m.err)
		require.Equal(t, len(m.faults) == 0, slices.Contains(g.Active(), 1))
	})
}

// A notice ends a session only if it can be read and names that session. A stall ends none by itself.
func FuzzNotice(f *testing.F) {
	const session = 7
	f.Add(mesh.Encode(notice{Session: session, Kind: noticeAgreeing}))
	f.Add(mesh.Encode(notice{Session: session + 1, Kind: noticeMasked}))
	f.Add([]byte(`{"Session":7,"Kind":-5,"Last":[1,2,3,4,5,6,7,8,9]}`))
	f.Add([]byte(`{"Session":7,`))
	for _, word := range []int{-1, wire.Dispatch, wire.Barrier + 1, 99} {
		f.Add(mesh.Encode(notice{Session: session, Kind: noticeStalled, Stall: stall{Word: word, Blocks: true}}))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		g := twoGroups(t, false)[0]
		p := &Session{Rank: 1, g: g, peer: g.mesh.Peer(1), id: session}
		p.release() // so that the notice waits for no signals
		g.sessions[1].Store(p)

		g.takeNotice(p.peer, body)
		var n notice
		require.Equal(t, json.Unmarshal(body, &n) == nil && n.Session == session && n.Kind != noticeStalled, p.cause() != nil)
		if theirs := p.claim.Load(); theirs != nil {
			require.False(t, (&stall{Word: wire.Dispatch, Sent: theirs.Sent, Blocks: true}).deadlocks(theirs), "it has had all that was sent")
		}
	})
}
