package main

// #include "front.h"
import "C"

import (
	"errors"
	"unsafe"

	"github.com/epmesh/epmesh/channels/p2p"
	contract "github.com/epmesh/epmesh/internal/device"
)

type endpoint struct {
	*p2p.Endpoint
	devices []*device
}

func (e *endpoint) close() error { return errors.Join(e.Close(), e.leaveDevices()) }

func (e *endpoint) leaveDevices() (err error) {
	for _, d := range e.devices {
		err = errors.Join(err, d.leave())
	}
	return err
}

func (a *args) endpoint(h handle) *endpoint { return find[endpoint](a, h, endpointKind) }

func (a *args) buffer(name string, b *C.epmesh_buffer) p2p.Buffer {
	if b = given(a, name, b); b.device == 0 {
		return p2p.Host(view[byte](a, name, &b.data, b.bytes))
	}
	if d := a.gpu(b.device); a.err == nil {
		return p2p.OnDevice(d.gpu, *word(&b.data), int(b.bytes))
	}
	return p2p.Buffer{}
}

//export goEndpointOpen
func goEndpointOpen(mesh handle, c *C.epmesh_endpoint_config, to *handle) C.int {
	return call(func() error {
		var a args
		m, c, to := a.mesh(mesh), input(&a, "config", c), result(&a, "endpoint", to)
		e, config := new(endpoint), p2p.Config{StagingBytes: int(c.staging_bytes)}
		for _, h := range view[handle](&a, "devices", &c.devices, c.device_count) {
			d := a.gpu(h)
			if a.err == nil {
				a.err = d.use()
			}
			if a.err == nil {
				e.devices, config.Devices = append(e.devices, d), append(config.Devices, d.gpu)
			}
		}
		if a.err == nil {
			e.Endpoint, a.err = p2p.Open(m.Mesh, config)
		}
		if a.err != nil {
			return errors.Join(a.err, e.leaveDevices())
		}
		return publish(to, endpointKind, mesh, e)
	})
}

type region struct {
	*p2p.Region
	memory shared // by its handle and its holds
}

func (r *region) close() error {
	r.Release()
	return r.memory.release()
}

// showRegion gives the caller a new region, which is in buffer.
func showRegion(out output[C.epmesh_region], endpoint handle, made *p2p.Region, buffer *C.epmesh_buffer) error {
	release, err := made.Hold(contract.Key{})
	if err != nil {
		return err
	}
	shown := zeroed[C.epmesh_region]()
	r := &region{Region: made, memory: shared{free: func() error { release(); return nil }}}
	if err := publish(&shown.handle, regionKind, endpoint, r); err != nil {
		return err
	}
	packed, err := made.Descriptor().MarshalBinary()
	copy(bytesOf(&shown.descriptor, C.sizeof_epmesh_descriptor), packed)
	copy(bytesOf(&shown.buffer, C.sizeof_epmesh_buffer), bytesOf(buffer, C.sizeof_epmesh_buffer))
	out.fill(shown)
	return err
}

//export goRegionAlloc
func goRegionAlloc(h handle, bytes C.int64_t, to *C.epmesh_region) C.int {
	return call(func() error {
		var a args
		e, out := a.endpoint(h), newOutput(&a, "region", to)
		if a.err != nil {
			return a.err
		}
		made, err := e.Alloc(int(bytes))
		if err != nil {
			return err
		}
		return showRegion(out, h, made, &C.epmesh_buffer{data: unsafe.Pointer(unsafe.SliceData(made.Bytes())), bytes: bytes})
	})
}

//export goRegionRegister
func goRegionRegister(h handle, b *C.epmesh_buffer, to *C.epmesh_region) C.int {
	return call(func() error {
		var a args
		e, buffer, out := a.endpoint(h), a.buffer("buffer", b), newOutput(&a, "region", to)
		if a.err != nil {
			return a.err
		}
		made, err := e.Register(buffer)
		if err != nil {
			return err
		}
		return showRegion(out, h, made, b)
	})
}
