package main

// #include "front.h"
import "C"

import (
	"context"
	"log/slog"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/ucx"
)

type connections struct {
	*channels.Mesh
	callbacks gate
}

func (m *connections) close() error {
	defer m.callbacks.close()
	return m.Close()
}

func (a *args) mesh(h handle) *connections { return find[connections](a, h, meshKind) }

var ways = [...]ucx.Way{
	C.EPMESH_TRANSPORT_AUTO: ucx.Auto, C.EPMESH_TRANSPORT_SHM: ucx.SHM, C.EPMESH_TRANSPORT_TCP: ucx.TCP, C.EPMESH_TRANSPORT_RMA: ucx.RMA,
}

func (a *args) meshConfig(c *C.epmesh_mesh_config, callbacks *gate) channels.Config {
	config := channels.Config{
		Rank: int(c.rank), Ranks: int(c.ranks), Members: a.list("members", &c.members), MaxRanks: int(c.max_ranks),
		Secret: C.GoString(c.secret), Timeout: time.Duration(c.timeout_ns),
	}
	if c.log != nil {
		config.Logger = slog.New(callersLog{log: *word(&c.log), user: *word(&c.user), level: slog.Level(c.log_level), gate: callbacks})
	}
	s, transport := find[store](a, c.store, storeKind), a.choice("transport", c.transport, C.EPMESH_TRANSPORT_INPROC)
	gpu := ""
	if d := optional[device](a, c.device, deviceKind); d != nil && d.gpu != nil {
		gpu = d.gpu.PCIAddress()
	}
	if a.err != nil {
		return config
	}
	config.Store, config.Transport = s.through(callbacks), &s.network
	if transport != C.EPMESH_TRANSPORT_INPROC {
		config.Transport = ucx.Transport{
			Way: ways[transport], Workers: int(c.workers), Channels: int(c.channels), Devices: C.GoString(c.net_devices), GPU: gpu,
		}
	}
	return config
}

//export goMeshConnect
func goMeshConnect(c *C.epmesh_mesh_config, until *C.epmesh_wait, to *handle) C.int {
	return call(func() error {
		var a args
		m := new(connections)
		to = result(&a, "mesh", to)
		config, w := a.meshConfig(input(&a, "config", c), &m.callbacks), a.wait(until)
		if a.err != nil {
			return a.err
		}
		err := w.sleep(func(ctx context.Context) (err error) {
			m.Mesh, err = channels.Connect(ctx, config)
			return err
		})
		if err != nil {
			m.callbacks.close()
			return err
		}
		return publish(to, meshKind, 0, m)
	})
}

//export goMeshPeers
func goMeshPeers(mesh handle, to **C.epmesh_list) C.int {
	return call(func() error {
		var a args
		m, to := a.mesh(mesh), result(&a, "ranks", to)
		if a.err == nil {
			*to = newList(m.Peers())
		}
		return a.err
	})
}

//export goMeshDisconnect
func goMeshDisconnect(mesh handle, l *C.epmesh_list) C.int {
	return call(func() error {
		var a args
		m, ranks := a.mesh(mesh), a.list("ranks", l)
		if a.err != nil {
			return a.err
		}
		return m.Disconnect(ranks...)
	})
}

//export goMeshSetTimeout
func goMeshSetTimeout(mesh handle, nanoseconds C.int64_t) C.int {
	return call(func() error {
		var a args
		m := a.mesh(mesh)
		if a.err != nil {
			return a.err
		}
		return m.SetTimeout(time.Duration(nanoseconds))
	})
}
