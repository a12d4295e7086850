package harness

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
)

// phasedRanks is what the ranks of a phased job share: one GPU with one stream, and a way to meet.
type phasedRanks struct {
	device   *Device
	arrivals chan arrival // at rank 0
}

// arrival is a rank that waits in Lead.
type arrival struct {
	rank  int
	value any
	done  chan<- error
}

// runPhased runs the ranks as goroutines on one device. None closes before all have returned, since rank 0
// enqueues work that uses the others' groups and memory.
func (j *Job[Spec, Result]) runPhased(ctx context.Context, setup Setup, spec Spec, onProgress ProgressFunc) (result Result, err error) {
	setup.Transport = InProcess
	near, err := locate(&setup, 0)
	if err != nil {
		return result, err
	}
	device, err := OpenDevice(setup, near.ordinal)
	if err != nil {
		return result, err
	}
	defer device.Close()

	shared := &phasedRanks{device: device, arrivals: make(chan arrival)}
	store, network, ranks := rendezvous.Memory(), &inproc.Network{}, make([]*Rank, setup.Ranks)
	running, ctx := errgroup.WithContext(ctx)
	for rank := range ranks {
		running.Go(func() (err error) {
			if ranks[rank], err = Connect(ctx, setup, Enrollment{Rank: rank, Store: store, Network: network, phased: shared}); err != nil {
				return err
			}
			if rank == 0 {
				result, err = j.perform(ctx, ranks[rank], spec, onProgress)
			} else {
				_, err = j.perform(ctx, ranks[rank], spec, nil)
			}
			return err
		})
	}
	err = running.Wait()

	var closing errgroup.Group
	for _, r := range ranks {
		if r != nil {
			closing.Go(func() error { r.Close(); return nil })
		}
	}
	_ = closing.Wait() // none fails
	return result, err
}

// Lead gives one rank the use of a stream that several share. When every phased rank has called it, rank 0 calls
// work with their values in order, while the others keep still, and then all return its error. A rank that is
// not phased has a stream of its own, and calls work at once with only its own value.
func Lead[T any](ctx context.Context, r *Rank, ours T, work func(all []T) error) error {
	switch {
	case r.phased == nil:
		return work([]T{ours})
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case r.Rank != 0:
		return r.phased.follow(ctx, r.Rank, ours)
	}
	all, followers := make([]T, len(r.Members)), make([]arrival, len(r.Members)-1)
	all[0] = ours
	for i := range followers {
		select {
		case followers[i] = <-r.phased.arrivals:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		theirs, inStep := followers[i].value.(T)
		if !inStep {
			return fmt.Errorf("rank %d is out of step with rank 0", followers[i].rank)
		}
		all[followers[i].rank] = theirs
	}
	err := work(all)
	for _, follower := range followers {
		follower.done <- err
	}
	return err
}

// follow waits with no timeout, since rank 0 may be timing any number of rounds. If that fails, the context ends.
func (p *phasedRanks) follow(ctx context.Context, rank int, value any) error {
	done := make(chan error, 1)
	select {
	case p.arrivals <- arrival{rank, value, done}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
