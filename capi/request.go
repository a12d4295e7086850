package main

// #include "front.h"
import "C"

import (
	"context"

	"github.com/epmesh/epmesh/channels/p2p"
)

type request struct{ *p2p.Request }

// close returns when the request's buffers are the caller's again.
func (r *request) close() error {
	r.Cancel()
	<-r.Done()
	return nil
}

func (a *args) request(h handle) *request { return find[request](a, h, requestKind) }

func postMessage(post func(*p2p.Endpoint, int, uint64, p2p.Buffer) *p2p.Request, h handle, rank int, tag uint64, b *C.epmesh_buffer, to *handle) C.int {
	return call(func() error {
		var a args
		e, buffer, to := a.endpoint(h), a.buffer("the buffer", b), result(&a, "request", to)
		if a.err != nil {
			return a.err
		}
		return publish(to, requestKind, h, &request{post(e.Endpoint, rank, tag, buffer)})
	})
}

//export goIsend
func goIsend(h handle, rank int, tag uint64, b *C.epmesh_buffer, to *handle) C.int {
	return postMessage((*p2p.Endpoint).Isend, h, rank, tag, b, to)
}

//export goIrecv
func goIrecv(h handle, rank int, tag uint64, b *C.epmesh_buffer, to *handle) C.int {
	return postMessage((*p2p.Endpoint).Irecv, h, rank, tag, b, to)
}

func (a *args) transfer(t *C.epmesh_transfer) p2p.Transfer {
	t = input(a, "transfer", t)
	transfer := p2p.Transfer{Rank: int(t.rank), Notification: a.bytes("notification", &t.notification)}
	if transfer.Notification == nil && *word(&t.notification.data) != 0 {
		transfer.Notification = []byte{}
	}
	blocks := view[C.epmesh_block](a, "blocks", &t.blocks, t.block_count)
	for i := 0; i < len(blocks) && a.err == nil; i++ {
		block := p2p.Block{Local: a.buffer("a block", &blocks[i].local), Offset: int(blocks[i].offset)}
		if remote := given(a, "a block's remote", blocks[i].remote); a.err == nil {
			a.err = block.Remote.UnmarshalBinary(bytesOf(remote, C.sizeof_epmesh_descriptor))
		}
		transfer.Blocks = append(transfer.Blocks, block)
	}
	return transfer
}

func postBlocks(post func(*p2p.Endpoint, p2p.Transfer) *p2p.Request, h handle, t *C.epmesh_transfer, to *handle) C.int {
	return call(func() error {
		var a args
		e, transfer, to := a.endpoint(h), a.transfer(t), result(&a, "request", to)
		if a.err != nil {
			return a.err
		}
		return publish(to, requestKind, h, &request{post(e.Endpoint, transfer)})
	})
}

//export goWrite
func goWrite(h handle, t *C.epmesh_transfer, to *handle) C.int {
	return postBlocks((*p2p.Endpoint).Write, h, t, to)
}

//export goRead
func goRead(h handle, t *C.epmesh_transfer, to *handle) C.int {
	return postBlocks((*p2p.Endpoint).Read, h, t, to)
}

//export goRequestWait
func goRequestWait(h handle, until *C.epmesh_wait, bytes *C.int64_t) C.int {
	return call(func() error {
		var a args
		r, w := a.request(h), a.wait(until)
		if a.err != nil {
			return a.err
		}
		done, err := r.Test()
		if !done {
			err = w.sleep(r.Wait)
		}
		if bytes != nil {
			*bytes = C.int64_t(r.Size())
		}
		return err
	})
}

//export goRequestDone
func goRequestDone(h handle, to *C.int64_t) C.int {
	return call(func() error {
		var a args
		r, to := a.request(h), result(&a, "done", to)
		if a.err == nil {
			done, _ := r.Test() // epmesh_request_wait says how it ended
			*to = flagOf(done)
		}
		return a.err
	})
}

//export goRequestCancel
func goRequestCancel(h handle) C.int {
	return call(func() error {
		var a args
		if r := a.request(h); a.err == nil {
			r.Cancel()
		}
		return a.err
	})
}

//export goAwaitNotification
func goAwaitNotification(h handle, rank int, until *C.epmesh_wait, to **C.epmesh_notification) C.int {
	return call(func() error {
		var a args
		e, w, to := a.endpoint(h), a.wait(until), result(&a, "notification", to)
		if a.err != nil {
			return a.err
		}
		return w.sleep(func(ctx context.Context) error {
			got, err := e.AwaitNotification(ctx, rank)
			if err == nil {
				n, b := newSized[C.epmesh_notification]()
				n.rank, n.message = C.int64_t(got.Rank), b.bytes(got.Message)
				*to = n
			}
			return err
		})
	})
}
