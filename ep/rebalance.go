package ep

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep/internal/balance"
)

// plan is the tables of all layers. Every rank makes the same from the statuses of one turn.
type plan struct {
	id        uint64
	ranks     []int
	rebalance bool
	layers    []layerPlan
}

type layerPlan struct {
	table Table
	moves []balance.Move // a move with no source is loaded
	lost  []int
}

// replan moves the experts to where a new plan wants them, switches to it, and parts from the ranks that leave.
func (s *settling) replan(ctx context.Context, all []*status, staying []int) error {
	var p *plan
	err := s.together(ctx, func(ctx context.Context) (err error) {
		if err = s.tidy(); err == nil {
			p, err = s.makePlan(all, staying)
		}
		if err == nil {
			s.cluttered = true
			err = s.moveWeights(ctx, p)
		}
		if err == nil {
			s.prepared = p
		}
		return err
	})
	if err != nil {
		return err
	}
	if s.leaving {
		s.count(p)
		return s.withdraw(nil)
	}
	if err := s.switchTo(p); err != nil {
		return err
	}
	var leavers []int
	for _, st := range all {
		if st.Leaving {
			leavers = append(leavers, st.Rank)
		}
	}
	return s.group.Mask(leavers...)
}

// together returns nil when all ranks have done their work. Meanwhile they keep gathering whether they are still
// at it, so that none is dropped for taking long, and the context of the work ends as soon as a peer fails.
func (s *settling) together(ctx context.Context, work func(context.Context) error) error {
	working, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	worked, met := make(chan error, 1), make(chan error, 1)
	go func() {
		err := s.awaitWorkers(ctx, worked)
		stop(err)
		met <- err
	}()
	endExcuse := s.group.mesh.Excuse() // a peer may have to wait in Agree until the work has stopped
	err := work(working)
	endExcuse()
	if working.Err() != nil {
		err = errDisturbed // and awaitWorkers knows better
	}
	worked <- err
	if outcome := <-met; err == nil || err == errDisturbed {
		return outcome
	}
	return err
}

func (s *settling) awaitWorkers(ctx context.Context, worked <-chan error) error {
	for busy := []byte{1}; ; {
		if busy != nil {
			select {
			case err := <-worked:
				if busy = nil; err != nil {
					return err
				}
			case <-time.After(min(s.group.mesh.CheckInterval(), 10*time.Millisecond)):
			}
		}
		values, err := s.gather(ctx, busy)
		if err != nil {
			return err
		}
		finished := true
		for _, theirs := range values {
			finished = finished && len(theirs) == 0
		}
		if finished {
			return nil
		}
	}
}

// makePlan starts from what the ranks say that they hold, and so needs no table that all have agreed on.
func (s *settling) makePlan(all []*status, staying []int) (*plan, error) {
	c := &s.group.config
	p := &plan{id: all[0].Nonce, ranks: staying, rebalance: slices.ContainsFunc(all, func(st *status) bool { return st.Rebalance })}
	hosts, transfers := make([]string, s.group.mesh.MaxRanks()), map[int]bool{}
	var live []int
	for _, st := range all {
		hosts[st.Rank], transfers[st.Rank], live = st.Host, st.Transfers, append(live, st.Rank)
	}
	for layer := range s.placements {
		request := PlanRequest{
			Experts: c.Experts, Load: make([]uint64, c.Experts), Ranks: staying, Hosts: hosts, Rebalance: p.rebalance,
			MinReplicas: min(s.config.MinReplicas, len(staying)*c.MaxLocalExperts/c.Experts),
			Spare:       s.config.Spare, MaxLocalExperts: c.MaxLocalExperts,
		}
		current := make(Table, c.Experts)
		for _, st := range all {
			for i, expert := range st.Layers[layer].Experts {
				current[expert], request.Current = append(current[expert], st.Rank), current
				request.Load[expert] += st.Layers[layer].Rows[i]
			}
		}
		table, err := Replan(request)
		if err != nil {
			return nil, err
		}
		moves, lost := balance.Moves(current, table, live, hosts)
		for i, move := range moves {
			moves[i].From = slices.DeleteFunc(move.From, func(from int) bool { return !transfers[from] || !transfers[move.To] })
		}
		p.layers = append(p.layers, layerPlan{table, moves, lost})
	}
	return p, nil
}

// transfer is one buffer of an expert, on its way to or from this rank.
type transfer struct {
	*p2p.Request
	layer, expert, peer, bytes int
	sends                      bool
}

// moveWeights posts all transfers, and loads the experts that have no source while those are under way.
func (s *settling) moveWeights(ctx context.Context, p *plan) error {
	var posted []transfer
	defer func() {
		for _, t := range posted {
			t.Cancel()
		}
		for _, t := range posted {
			<-t.Done() // until then the buffer is not the caller's
		}
	}()
	self, tag := s.group.mesh.Rank(), p.id
	for layer, l := range p.layers {
		for _, move := range l.moves {
			if tag += maxBuffers; len(move.From) == 0 || move.To != self && move.From[0] != self {
				continue
			}
			more, err := s.post(layer, move, tag)
			if posted = append(posted, more...); err != nil {
				return err
			}
		}
	}
	for layer, l := range p.layers {
		for _, move := range l.moves {
			if move.To != self || len(move.From) > 0 {
				continue
			}
			if ctx.Err() != nil {
				return errDisturbed
			}
			if err := s.config.Load(ctx, layer, move.Expert); err != nil {
				return fmt.Errorf("ep: loading expert %d of layer %d: %w", move.Expert, layer, err)
			}
		}
	}
	for _, t := range posted {
		if err := t.await(ctx); err != nil {
			return err
		}
	}
	return nil
}

// maxBuffers bounds those of one expert, since each has a tag of its own.
const maxBuffers = 1 << 16

// post starts one end of a move. An empty message follows the buffers, so that if the two ranks give different
// numbers of them, one gets a message of the wrong size and neither waits for ever.
func (s *settling) post(layer int, move balance.Move, tag uint64) (posted []transfer, err error) {
	buffers, err := s.config.Weights(layer, move.Expert)
	if err == nil && len(buffers) >= maxBuffers {
		err = fmt.Errorf("there are %d buffers but must be fewer than %d", len(buffers), maxBuffers)
	}
	if err == nil && slices.ContainsFunc(buffers, func(b p2p.Buffer) bool { return b.Size() == 0 }) {
		err = errors.New("a buffer is empty: leave it out")
	}
	if err != nil {
		return nil, fmt.Errorf("ep: the weights of expert %d of layer %d: %w", move.Expert, layer, err)
	}
	peer, start := move.To, s.config.Endpoint.Isend
	if move.To == s.group.mesh.Rank() {
		peer, start = move.From[0], s.config.Endpoint.Irecv
	}
	for i, buffer := range append(slices.Clip(buffers), p2p.Buffer{}) {
		posted = append(posted, transfer{start(peer, tag+uint64(i), buffer), layer, move.Expert, peer, buffer.Size(), peer == move.To})
	}
	return posted, nil
}

func (t transfer) await(ctx context.Context) error {
	select {
	case <-t.Done():
	case <-ctx.Done():
		return errDisturbed
	}
	_, err := t.Test()
	if t.sends && errors.Is(err, p2p.ErrTooLarge) { // the receiver reports it, so that a bad joiner ends no member
		return nil
	}
	for _, kind := range []error{channels.ErrGone, channels.ErrTimeout, channels.ErrDropped, p2p.ErrCanceled} {
		if errors.Is(err, kind) {
			return errDisturbed
		}
	}
	if err == nil && t.Size() != t.bytes {
		err = fmt.Errorf("%w: a buffer has %d bytes here and %d there", channels.ErrMismatch, t.bytes, t.Size())
	}
	if err != nil {
		return fmt.Errorf("ep: moving expert %d of layer %d with rank %d: %w", t.expert, t.layer, t.peer, err)
	}
	return nil
}

// switchTo sets the tables of a plan whose weights all ranks have.
func (s *settling) switchTo(p *plan) error {
	for layer, l := range p.layers {
		// A table that stays keeps its count of the load, unless that has just been used.
		if placement := s.placements[layer]; p.rebalance || !slices.EqualFunc(l.table, placement.Table(), slices.Equal) {
			if err := placement.Set(l.table, s.config.Stream); err != nil {
				return err
			}
		}
	}
	s.plan, s.ranks, s.prepared, s.cluttered = p.id, p.ranks, nil, true
	s.wantsRebalance = s.wantsRebalance && !p.rebalance
	s.count(p)
	return s.tidy()
}

// count adds a plan to the result.
func (s *settling) count(p *plan) {
	if s.result.Lost == nil {
		s.result.Lost = make([][]int, len(p.layers))
	}
	for layer, l := range p.layers {
		s.result.Moved += len(l.moves)
		s.result.Lost[layer] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.result.Lost[layer], l.lost))))
	}
}

// held returns the experts of a layer whose weights this rank has and serves.
func (m *Member) held(layer int) []int {
	if m.plan == 0 {
		return nil
	}
	return m.placements[layer].Local()
}

// tidy tells the caller which weights to keep, if it may have others.
func (m *Member) tidy() error {
	for layer := 0; m.cluttered && layer < len(m.placements); layer++ {
		if err := m.config.Keep(layer, m.held(layer)); err != nil {
			return fmt.Errorf("ep: keeping the experts of layer %d: %w", layer, err)
		}
	}
	m.cluttered = false
	return nil
}
