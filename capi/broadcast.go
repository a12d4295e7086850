package main

// #include "front.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/epmesh/epmesh/channels/p2p"
)

func (a *args) ring(r *C.epmesh_ring) p2p.Ring {
	r = input(a, "ring", r)
	return p2p.Ring{Ranks: a.list("the ring's ranks", &r.ranks), BucketBytes: int(r.bucket_bytes), Tag: uint64(r.tag)}
}

//export goBroadcast
func goBroadcast(h handle, r *C.epmesh_ring, first uintptr, count C.int64_t, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		e, ring, w := a.endpoint(h), a.ring(r), a.wait(until)
		var tensors []p2p.Tensor
		each := view[C.epmesh_named_tensor](&a, "tensors", &first, count)
		for i := range each {
			t := &each[i]
			tensors = append(tensors, p2p.Tensor{
				Name: C.GoString(t.name), DType: C.GoString(t.dtype), Shape: a.list("a shape", &t.shape), Data: a.buffer("a tensor", &t.buffer),
			})
		}
		if a.err != nil {
			return a.err
		}
		return w.sleep(func(ctx context.Context) error { return e.Broadcast(ctx, ring, tensors) })
	})
}

func takePiece(thread *callersThread, take, user C.uintptr_t, piece p2p.Piece) error {
	p, b := newSized[C.epmesh_piece]()
	defer b.free()
	p.name, p.dtype, p.shape = b.text(piece.Name), b.text(piece.DType), list(b, piece.Shape)
	p.tensor_bytes, p.offset = C.int64_t(piece.TensorBytes), C.int64_t(piece.Offset)
	// A bucket may be Go's memory, in which case the piece keeps it alive.
	*word(&p.data.data), p.data.count = uintptr(unsafe.Pointer(unsafe.SliceData(piece.Data))), C.int64_t(len(piece.Data))
	to := &array[C.epmesh_buffer](b, 1)[0]
	if err := thread.callBack("take", func() C.int { return C.epc_take(take, user, p, to) }); err != nil || to.bytes == 0 {
		return err
	}
	var a args
	if tensor := a.buffer("the tensor", to); a.err == nil {
		a.err = piece.CopyTo(tensor)
	}
	return a.callbackError()
}

//export goReceiveBroadcast
func goReceiveBroadcast(h handle, r *C.epmesh_ring, take, user C.uintptr_t, until *C.epmesh_wait) C.int {
	return call(func() error {
		var a args
		e, ring, w := a.endpoint(h), a.ring(r), a.wait(until)
		if take == 0 {
			a.refuse("take is NULL")
		}
		if a.err != nil {
			return a.err
		}
		var thread callersThread
		return w.sleepWithCallbacks(&thread, func(ctx context.Context) error {
			return e.ReceiveBroadcast(ctx, ring, func(piece p2p.Piece) error { return takePiece(&thread, take, user, piece) })
		})
	})
}
