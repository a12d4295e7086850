package main

// #include "front.h"
import "C"

import (
	"context"
	"errors"
	"maps"
	"slices"
	"unsafe"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/ep"
)

//export goActive
func goActive(h handle, to **C.epmesh_list) C.int {
	return call(func() error {
		var a args
		g, to := a.group(h), result(&a, "ranks", to)
		if a.err == nil {
			*to = newList(g.Active())
		}
		return a.err
	})
}

//export goWriteActive
func goWriteActive(h handle, t *C.epmesh_tensor, stream uintptr) C.int {
	return call(func() error {
		var a args
		g, to := a.group(h), a.tensor("to", given(&a, "to", t))
		if a.err != nil {
			return a.err
		}
		return g.WriteActive(to, ep.Stream(stream))
	})
}

//export goMask
func goMask(h handle, l *C.epmesh_list) C.int {
	return call(func() error {
		var a args
		g, ranks := a.group(h), a.list("ranks", l)
		if a.err != nil {
			return a.err
		}
		return g.Mask(ranks...)
	})
}

//export goActivate
func goActivate(h handle, l *C.epmesh_list, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		g, ranks, w := a.group(h), a.list("ranks", l), a.wait(until)
		if a.err != nil {
			return a.err
		}
		return w.sleep(func(ctx context.Context) error { return g.Activate(ctx, ranks...) })
	})
}

//export goBarrier
func goBarrier(h handle, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		g, ctx := a.group(h), a.wait(until).spinning()
		defer ctx.done()
		if a.err != nil {
			return a.err
		}
		return g.noting(g.Barrier(ctx))
	})
}

//export goAllGather
func goAllGather(h handle, v *C.epmesh_bytes, until *C.epmesh_wait, to **C.epmesh_gathered) C.int {
	return call(func() error {
		var a args
		g, value, w, to := a.group(h), a.bytes("value", v), a.wait(until), result(&a, "gathered", to)
		if a.err != nil {
			return a.err
		}
		var values map[int][]byte
		err := w.sleep(func(ctx context.Context) (err error) {
			values, err = g.AllGather(ctx, value)
			return err
		})
		if values != nil {
			ranks := slices.Sorted(maps.Keys(values))
			gathered, b := newSized[C.epmesh_gathered]()
			each := array[C.epmesh_bytes](b, len(ranks))
			for i, rank := range ranks {
				each[i] = b.bytes(values[rank])
			}
			gathered.ranks, gathered.values = list(b, ranks), unsafe.SliceData(each)
			*to = gathered
		}
		return g.noting(err)
	})
}

//export goAgree
func goAgree(h handle, until *C.epmesh_wait, to **C.epmesh_agreement) C.int {
	return call(func() error {
		var a args
		g, w, to := a.group(h), a.wait(until), result(&a, "agreement", to)
		if a.err != nil {
			return a.err
		}
		var agreed ep.Agreement
		err := w.sleep(func(ctx context.Context) (err error) {
			agreed, err = g.Agree(ctx)
			return err
		})
		if err == nil || errors.Is(err, channels.ErrDropped) || errors.Is(err, ep.ErrNoQuorum) {
			agreement, b := newSized[C.epmesh_agreement]()
			agreement.ranks, agreement.failed_step, agreement.repeat = list(b, agreed.Ranks), C.int64_t(agreed.FailedStep), C.int64_t(agreed.Repeat)
			*to = agreement
		}
		return err
	})
}
