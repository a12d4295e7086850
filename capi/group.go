package main

// #include "front.h"
import "C"

import (
	"context"
	"errors"
	"strings"
	"sync"
	"unsafe"

	"github.com/epmesh/epmesh/ep"
	contract "github.com/epmesh/epmesh/internal/device"
)

type group struct {
	*ep.Group
	handle     handle
	placements []handle // of each layer
	member     *member  // nil unless it is from epmesh_join
	memory     shared   // by its handle and its holds; package ep counts the open steps

	mu    sync.Mutex
	steps []step // that are open
}

func (g *group) close() error { return errors.Join(g.Close(), g.memory.release()) }

func (a *args) group(h handle) *group { return find[group](a, h, groupKind) }

var (
	layouts = [...]ep.Layout{
		C.EPMESH_LAYOUT_CONTIGUOUS: ep.Contiguous, C.EPMESH_LAYOUT_BATCHED: ep.Batched, C.EPMESH_LAYOUT_PER_TOKEN: ep.PerToken,
	}
	combines = [...]ep.CombineMode{C.EPMESH_COMBINE_EXACT: ep.Exact, C.EPMESH_COMBINE_LOCAL: ep.Local}
)

// groupConfig also returns the device, which is nil by default.
func (a *args) groupConfig(name string, c *C.epmesh_group_config) (ep.Config, *device) {
	c = input(a, name, c)
	format := a.format(&c.format)
	config := ep.Config{
		Experts: int(c.experts), TopK: int(c.top_k), Hidden: int(c.hidden), MaxTokens: int(c.max_tokens),
		Element: a.dtype(name, c.dtype),
		Wire:    format.Wire, RowBytes: format.RowBytes, ScaleBytes: format.ScaleBytes, ScaleLayout: format.ScaleLayout,
		Layout: layouts[a.choice("layout", c.layout, C.EPMESH_LAYOUT_PER_TOKEN)], Alignment: int(c.alignment),
		Combine: combines[a.choice("combine", c.combine, C.EPMESH_COMBINE_LOCAL)], CombineWire: a.wire("combine_wire", c.combine_wire),
		MaxLocalExperts: int(c.max_local_experts), InFlight: int(c.in_flight), Quorum: int(c.quorum),
		StreamOnly: a.flag("stream_only", c.stream_only), PreferLocal: a.flag("prefer_local", c.prefer_local),
		Members: a.list("members", &c.members), Name: C.GoString(c.name),
		SpreadOverAll: a.flag("spread_over_all", c.spread_over_all),
	}
	if ways := C.GoString(c.ways); ways != "" {
		config.Ways = strings.Split(ways, ",")
	}
	d := optional[device](a, c.device, deviceKind)
	if d != nil {
		config.Device = d.Device
	}
	return config, d
}

// openGroup gives the caller the group that open fills in, with the placements that it returns.
func openGroup(to *handle, mesh handle, d *device, open func(*group) ([]*ep.Placement, error)) error {
	if err := d.use(); err != nil {
		return err
	}
	g := new(group)
	placements, err := open(g)
	if err != nil {
		return total{errors.Join(err, d.leave())}
	}
	release, err := g.Hold(contract.Key{})
	if err != nil {
		return errors.Join(err, d.leave())
	}
	g.memory.free = func() error { return errors.Join(release(), d.leave()) }

	if err := publish(&g.handle, groupKind, mesh, g); err != nil {
		return err
	}
	g.placements = make([]handle, len(placements))
	for layer, p := range placements {
		if err := publish(&g.placements[layer], placementKind, g.handle, p); err != nil {
			return errors.Join(err, closeHandle(g.handle))
		}
	}
	*to = g.handle
	return nil
}

//export goGroupOpen
func goGroupOpen(mesh handle, c *C.epmesh_group_config, until *C.epmesh_wait, to *handle) C.int {
	return call(func() error {
		var a args
		m, w, to := a.mesh(mesh), a.wait(until), result(&a, "group", to)
		config, d := a.groupConfig("config", c)
		if a.err != nil {
			return a.err
		}
		return openGroup(to, mesh, d, func(g *group) ([]*ep.Placement, error) {
			err := w.sleep(func(ctx context.Context) (err error) {
				g.Group, err = ep.Open(ctx, m.Mesh, config)
				return err
			})
			if err != nil {
				return nil, err
			}
			return []*ep.Placement{g.Placement()}, nil
		})
	})
}

//export goGroupFootprint
func goGroupFootprint(c *C.epmesh_group_config, maxRanks C.int64_t, to *C.epmesh_footprint) C.int {
	return call(func() error {
		var a args
		out := newOutput(&a, "footprint", to)
		config, _ := a.groupConfig("config", c)
		if a.err != nil {
			return a.err
		}
		size, err := ep.SizeOf(config, int(maxRanks))
		out.fill(&C.epmesh_footprint{window_bytes: C.int64_t(size.Window), inbox_bytes: C.int64_t(size.Inbox), private_bytes: C.int64_t(size.Private)})
		return err
	})
}

//export goGroupStatus
func goGroupStatus(h handle) C.int {
	return call(func() error {
		var a args
		g := a.group(h)
		if a.err != nil {
			return a.err
		}
		return g.noting(g.Status())
	})
}

//export goGroupStats
func goGroupStats(h handle, to **C.epmesh_stats) C.int {
	return call(func() error {
		var a args
		g, to := a.group(h), result(&a, "stats", to)
		if a.err != nil {
			return a.err
		}
		stats, err := g.Stats()
		if err != nil {
			return err
		}
		s, b := newSized[C.epmesh_stats]()
		s.steps, s.registered_bytes, s.expert_rows = C.int64_t(stats.Steps), C.int64_t(stats.RegisteredBytes), list(b, stats.ExpertRows)
		peers := array[*C.epmesh_peer_stats](b, len(stats.Peers))
		for i, peer := range stats.Peers {
			p := sized[C.epmesh_peer_stats](b)
			p.rank, p.active, p.way, p.reason = C.int64_t(peer.Rank), flagOf(peer.Active), b.text(peer.Way), b.text(peer.Reason)
			p.waited_ns, p.failures, p.channel_bytes = C.int64_t(peer.Waited), C.int64_t(peer.Failures), list(b, peer.ChannelBytes)
			peers[i] = p
		}
		s.peers, s.peer_count = unsafe.SliceData(peers), C.int64_t(len(peers))
		*to = s
		return nil
	})
}
