package p2p

import (
	"context"
	"io"

	"github.com/epmesh/epmesh/internal/mesh"
)

// Ring describes a broadcast. It must be the same on all of its ranks.
type Ring struct {
	// Ranks lists those that take part, in the order in which buckets pass. The first has the tensors.
	Ranks []int
	// BucketBytes is the size of each rank's two buckets: at least 4 KiB, and 16 MiB by default.
	BucketBytes int
	// Tag tells apart broadcasts on the same Ranks. Those with one tag match in the order of the calls, so
	// a retry needs a new tag only if some rank never made the call that failed.
	Tag uint64
}

// Tensor is what a broadcast sends. Its bytes are in Data or come from Reader.
type Tensor struct {
	Name  string
	DType string // as in a safetensors file: "BF16", "F32", "F8_E4M3", "U8", ...
	Shape []int

	Data   Buffer
	Reader io.ReaderAt
}

// Piece is a tensor as it arrives, or a part of one that a bucket's end has cut.
type Piece struct {
	Name  string
	DType string
	Shape []int

	TensorBytes int // of the whole tensor
	Offset      int // of Data in the tensor
	// Data has whole elements, and starts at a multiple of 64 in memory and in the tensor. It lies in a
	// bucket that is being passed on, so it is for reading only, and only until the function returns.
	Data []byte

	endpoint *Endpoint
}

// CopyTo copies the piece to its place in a buffer for the whole tensor, on the host or a GPU.
func (p Piece) CopyTo(tensor Buffer) error {
	switch {
	case p.endpoint == nil:
		return wrap(badInput("the piece is not from a broadcast"))
	case tensor.err == nil && tensor.size != p.TensorBytes:
		return wrap(badInput("the tensor has %d bytes but its buffer has %d", p.TensorBytes, tensor.size))
	}
	return wrap(p.endpoint.copyBuffer(tensor.Slice(p.Offset, len(p.Data)), Host(p.Data)))
}

// Broadcast sends tensors from this rank, which is the ring's first, to the others, which call
// [Endpoint.ReceiveBroadcast]. It returns nil once all of them have taken everything. While one bucket
// travels the other is filled, and no rank needs more memory than those two.
//
// If a rank dies, is late by the mesh's timeout, has an error or sees its context end, the broadcast
// fails at once on every rank that is still in it. The survivors can then start another.
func (e *Endpoint) Broadcast(ctx context.Context, ring Ring, tensors []Tensor) error {
	return wrap(e.broadcast(ctx, ring, true, func(r *relay) error {
		p, err := newPacker(e, tensors, r.bucketBytes)
		if err != nil {
			return err
		}
		for i, last := 0, false; !last; i ^= 1 {
			if err := r.wait(r.sends[i], r.next); err != nil {
				return err
			}
			var used int
			if used, last, err = p.pack(r.bucket(i)); err != nil {
				return err
			}
			r.forward(i, used)
		}
		return nil
	}))
}

// ReceiveBroadcast takes part in a [Endpoint.Broadcast], and gives take each piece in the order sent.
// An empty tensor has one empty piece. An error from take ends the broadcast. A result of nil means that
// this rank and all after it in the ring have taken everything.
func (e *Endpoint) ReceiveBroadcast(ctx context.Context, ring Ring, take func(Piece) error) error {
	return wrap(e.broadcast(ctx, ring, false, func(r *relay) error {
		if take == nil {
			return badInput("the function that takes the pieces is nil")
		}
		r.receive(0)
		for i, last := 0, false; !last; i ^= 1 {
			if err := r.wait(r.receiving, r.previous); err != nil {
				return err
			}
			bucket := r.bucket(i)[:r.receiving.Size()]
			var theirs int
			var err error
			if theirs, last, err = readBucketHead(bucket); err != nil {
				return err
			}
			if theirs != r.bucketBytes {
				return mesh.Explain(mesh.ErrMismatch, "rank %d has BucketBytes %d but rank %d has %d",
					ring.Ranks[0], theirs, e.rank, r.bucketBytes)
			}
			r.forward(i, len(bucket))
			if !last {
				if err := r.wait(r.sends[i^1], r.next); err != nil {
					return err
				}
				r.receive(i ^ 1)
			}
			if err := e.unpack(bucket, take); err != nil {
				return err
			}
		}
		return nil
	}))
}
