package transfer

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/stats"
	"github.com/epmesh/epmesh/internal/mesh"
)

type order struct {
	Spec  Spec
	Sweep Sweep
}

// run is what one start of the ranks has measured.
type run struct {
	DeviceName  string
	Way, Reason string // to rank 1
	Mapped      bool
	Sizes       []measurement
}

// measurement has each batch's times in µs. Pace is from one batch's end to the next one's.
type measurement struct {
	Prepare, Post, Transfer, Pace []float64
	Wrong                         string
}

// player is one rank. Even ranks start the transfers, each with the next rank; a broadcast starts on rank 0.
type player struct {
	*arena
	rank    *harness.Rank
	spec    Spec
	partner int
	remote  []p2p.Descriptor
}

func runRank(ctx context.Context, r *harness.Rank, o order) (done run, err error) {
	spec := o.Spec
	err = r.Agree(ctx, harness.Flag("--op", spec.Op), harness.Flag("--block-size", spec.BlockBytes), harness.Flag("--batch", spec.Batches),
		harness.Flag("--iters", spec.Iters), harness.Flag("--warmup", spec.Warmup), harness.Flag("--in-flight", spec.InFlight),
		harness.Flag("--devices", spec.Devices), harness.Flag("--seed", spec.Seed), harness.Flag("--workers, --channels and --repeats", o.Sweep))
	if err != nil {
		return done, err
	}
	p := &player{rank: r, spec: spec, partner: r.Rank ^ 1}
	if p.arena, err = openArena(r, spec); err != nil {
		return done, err
	}
	if err := p.swapDescriptors(ctx); err != nil {
		return done, err
	}
	done.DeviceName = r.Device.Kernels.String()
	if r.Rank == 0 {
		link := (*mesh.Mesh)(r.Mesh).Peer(1).Link
		done.Way, done.Reason, done.Mapped = link.Way(), link.Reason(), link.Maps()
	}
	for i, of := range spec.sizes() {
		// The warm-up and the timed batches each move bytes of their own, and each is checked.
		warm, err := p.measure(ctx, of, 2*i, 1+min(spec.Warmup, spec.iters(of)))
		if err != nil {
			return done, fmt.Errorf("%v: %w", of, err)
		}
		timed, err := p.measure(ctx, of, 2*i+1, spec.iters(of))
		if err != nil {
			return done, fmt.Errorf("%v: %w", of, err)
		}
		if timed.Wrong = cmp.Or(warm.Wrong, timed.Wrong); r.Rank != 0 {
			timed = measurement{Wrong: timed.Wrong}
		}
		done.Sizes = append(done.Sizes, timed)
	}
	return done, nil
}

func (p *player) swapDescriptors(ctx context.Context) error {
	var ours [][]byte
	for _, region := range p.regions {
		packed, _ := region.Descriptor().MarshalBinary()
		ours = append(ours, packed)
	}
	all, err := harness.Share(ctx, p.rank, ours)
	if err != nil || p.spec.Op == Broadcast {
		return err
	}
	p.remote = make([]p2p.Descriptor, len(all[p.partner]))
	for i, packed := range all[p.partner] {
		err = cmp.Or(err, p.remote[i].UnmarshalBinary(packed))
	}
	return err
}

// source is the rank whose bytes this one must end with.
func (p *player) source() int {
	switch p.spec.Op {
	case Broadcast:
		return 0
	case Read:
		return p.rank.Rank | 1
	}
	return p.rank.Rank &^ 1
}

func (p *player) measure(ctx context.Context, of size, check, iters int) (m measurement, err error) {
	want := pattern{p.spec.Seed, p.source(), check}
	if err := p.load(of, want, p.source() != p.rank.Rank); err != nil {
		return m, err
	}
	if err := p.rank.Meet(ctx); err != nil {
		return m, err
	}
	if m, err = p.play(ctx, of, iters); err != nil {
		return m, err
	}
	block, err := p.differs(of, want)
	if err != nil {
		return m, err
	}
	if block >= 0 {
		m.Wrong = fmt.Sprintf("%v: block %d on rank %d is not what rank %d sent", of, block, p.rank.Rank, want.rank)
	}
	all, err := harness.Share(ctx, p.rank, m.Wrong)
	m.Wrong = cmp.Or(all...)
	return m, err
}

// play moves the batches, with up to InFlight of them posted, and returns when all have arrived.
func (p *player) play(ctx context.Context, of size, iters int) (m measurement, err error) {
	oneSided := p.spec.Op == Write || p.spec.Op == Read
	if oneSided && p.rank.Rank%2 == 1 {
		_, err := p.endpoint.AwaitNotification(ctx, p.partner)
		return m, err
	}
	type posted struct {
		at       time.Duration
		requests []*p2p.Request
	}
	for _, samples := range []*[]float64{&m.Prepare, &m.Post, &m.Transfer, &m.Pace} {
		*samples = make([]float64, 0, iters)
	}
	prepare, post := p.operation(ctx, of)
	flying, ended := make([]posted, p.spec.InFlight), mesh.Now()
	for next, oldest := 0, 0; oldest < iters; {
		if next < iters && next-oldest < len(flying) {
			batch, start := &flying[next%len(flying)], mesh.Now()
			prepare()
			prepared := mesh.Now()
			if batch.requests, err = post(batch.requests[:0]); err != nil {
				return m, err
			}
			if batch.at = mesh.Now(); p.spec.Op == Broadcast { // the call is the transfer
				batch.at = prepared
			}
			m.Prepare, m.Post = append(m.Prepare, stats.Microseconds(prepared-start)), append(m.Post, stats.Microseconds(batch.at-prepared))
			next++
			continue
		}
		batch := &flying[oldest%len(flying)]
		for _, request := range batch.requests {
			if err := request.Wait(ctx); err != nil {
				return m, err
			}
		}
		now := mesh.Now()
		m.Transfer, m.Pace = append(m.Transfer, stats.Microseconds(now-batch.at)), append(m.Pace, stats.Microseconds(now-ended))
		ended = now
		oldest++
	}
	if oneSided {
		err = p.endpoint.Write(p2p.Transfer{Rank: p.partner, Notification: []byte("done")}).Wait(ctx)
	}
	return m, err
}

// operation returns how a batch is described, and how it is then posted.
func (p *player) operation(ctx context.Context, of size) (prepare func(), post func([]*p2p.Request) ([]*p2p.Request, error)) {
	if p.spec.Op == Broadcast {
		return p.broadcast(ctx, of)
	}
	e, blocks := p.endpoint, make([]p2p.Block, of.batch)
	prepare = func() {
		for i := range blocks {
			device, offset := deal(i, of.block, len(p.remote))
			blocks[i] = p2p.Block{Local: p.block(i, of.block), Remote: p.remote[device], Offset: offset}
		}
	}
	transfer, message := e.Write, e.Isend
	if p.spec.Op == Read {
		transfer = e.Read
	}
	if p.rank.Rank%2 == 1 {
		message = e.Irecv
	}
	return prepare, func(requests []*p2p.Request) ([]*p2p.Request, error) {
		if p.spec.Op != SendRecv {
			return append(requests, transfer(p2p.Transfer{Rank: p.partner, Blocks: blocks})), nil
		}
		for _, b := range blocks {
			requests = append(requests, message(p.partner, 0, b.Local))
		}
		return requests, nil
	}
}

// broadcast sends each block as a tensor.
func (p *player) broadcast(ctx context.Context, of size) (prepare func(), post func([]*p2p.Request) ([]*p2p.Request, error)) {
	ring, tensors := p2p.Ring{Ranks: p.rank.Members}, make([]p2p.Tensor, of.batch)
	prepare = func() {
		for i := range tensors {
			tensors[i] = p2p.Tensor{Name: strconv.Itoa(i), DType: "U8", Shape: []int{of.block}, Data: p.block(i, of.block)}
		}
	}
	return prepare, func([]*p2p.Request) ([]*p2p.Request, error) {
		if p.rank.Rank == 0 {
			return nil, p.endpoint.Broadcast(ctx, ring, tensors)
		}
		return nil, p.endpoint.ReceiveBroadcast(ctx, ring, func(piece p2p.Piece) error {
			i, err := strconv.Atoi(piece.Name)
			return cmp.Or(err, piece.CopyTo(p.block(i, of.block)))
		})
	}
}
