// Weights broadcasts a safetensors checkpoint from rank 0 along a ring of ranks.
//
//	go run ./examples/weights [--ranks N] [--bucket-bytes N] [--tcp] CHECKPOINT
//
// CHECKPOINT is a safetensors file, or a Hugging Face checkpoint's directory. No rank holds more of it than
// two buckets. Each prints a digest of what it has received, where an engine would call Piece.CopyTo.
// The ranks are goroutines here; as processes they would differ only in their store.
package main

import (
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"

	"golang.org/x/sync/errgroup"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/examples/safetensors"
)

type options struct {
	path               string
	ranks, bucketBytes int
	tcp                bool
}

func main() {
	var o options
	flag.IntVar(&o.ranks, "ranks", 3, "the ranks in the ring")
	flag.IntVar(&o.bucketBytes, "bucket-bytes", 4<<20, "the size of each rank's two buckets")
	flag.BoolVar(&o.tcp, "tcp", false, "use loopback TCP instead of shared memory")
	flag.Parse()
	if o.path = flag.Arg(0); flag.NArg() != 1 || o.ranks < 2 || o.ranks > 64 {
		fmt.Fprintln(os.Stderr, "usage: weights [--ranks 2..64] [--bucket-bytes N] [--tcp] CHECKPOINT")
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, o, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "weights:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options, out io.Writer) error {
	file, err := safetensors.OpenCheckpoint(o.path)
	if err != nil {
		return err
	}
	defer file.Close()
	ring := p2p.Ring{BucketBytes: o.bucketBytes}
	for rank := range o.ranks {
		ring.Ranks = append(ring.Ranks, rank)
	}
	transport := ucx.Transport{Way: ucx.SHM, Devices: "lo"}
	if o.tcp {
		transport.Way = ucx.TCP
	}

	store, summaries := rendezvous.Memory(), make([]string, o.ranks)
	// Meshes close last, so that the first error is the cause and not a peer's "it has left".
	meshes := make(chan *channels.Mesh, o.ranks)
	defer func() {
		for len(meshes) > 0 {
			(<-meshes).Close()
		}
	}()
	ranks, ctx := errgroup.WithContext(ctx)
	for rank := range o.ranks {
		ranks.Go(func() error {
			mesh, err := channels.Connect(ctx, channels.Config{Rank: rank, Ranks: o.ranks, Store: store, Transport: transport})
			if err != nil {
				return err
			}
			meshes <- mesh
			endpoint, err := p2p.Open(mesh, p2p.Config{})
			if err != nil {
				return err
			}
			if rank == 0 {
				return send(ctx, endpoint, ring, file)
			}
			summaries[rank], err = receive(ctx, endpoint, ring)
			return err
		})
	}
	if err := ranks.Wait(); err != nil {
		return err
	}
	for rank := 1; rank < o.ranks; rank++ {
		fmt.Fprintf(out, "rank %d: %s\n", rank, summaries[rank])
	}
	return nil
}

// send gives the broadcast a reader for each tensor, so the file is read straight into the buckets.
func send(ctx context.Context, e *p2p.Endpoint, ring p2p.Ring, file *safetensors.File) error {
	var tensors []p2p.Tensor
	for _, info := range file.Tensors() {
		section, err := file.Section(info.Name)
		if err != nil {
			return err
		}
		tensors = append(tensors, p2p.Tensor{Name: info.Name, DType: info.DType, Shape: info.Shape, Reader: section})
	}
	return e.Broadcast(ctx, ring, tensors)
}

// receive hashes each tensor's name, type, shape and bytes, in the order of their names.
func receive(ctx context.Context, e *p2p.Endpoint, ring p2p.Ring) (summary string, err error) {
	digest, tensors, bytes := sha256.New(), 0, 0
	err = e.ReceiveBroadcast(ctx, ring, func(piece p2p.Piece) error {
		if piece.Offset == 0 {
			tensors++
			fmt.Fprintln(digest, piece.Name, piece.DType, piece.Shape)
		}
		bytes += len(piece.Data)
		_, err := digest.Write(piece.Data)
		return err
	})
	return fmt.Sprintf("%d tensors, %d bytes, SHA-256 %x", tensors, bytes, digest.Sum(nil)), err
}
