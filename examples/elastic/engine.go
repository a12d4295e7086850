package main

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"slices"

	"github.com/epmesh/epmesh/ep"
)

const (
	// A request is one row of a micro-batch. All of a rank's start together, and decode this many tokens.
	requestLength = 8
	batchRows     = 4
	// prompts is how many different ones the requests take in turn.
	prompts = 64

	rebalanceEvery = 3 * requestLength
	spareReplicas  = 4
)

// engine decodes one rank's requests. Its state changes only in emit, so a round can be taken again.
type engine struct {
	*model
	rank           int
	tokens, events io.Writer

	batches [2]microBatch
	round   uint64
	active  []int // as last reported
}

// microBatch has no rows while the rank waits for its next requests.
type microBatch struct {
	firstPrompt int
	state       []uint16 // after the last token that was emitted
	x           []uint16 // on its way through the layers
}

func (e *engine) dropRequests() { e.batches = [2]microBatch{} }

// decode takes both micro-batches through all layers, so that one travels while the experts work on the other.
// It stops after a layer that fails, with no step in flight.
func (e *engine) decode(ctx context.Context, group *ep.Group, placements []*ep.Placement, round uint64) error {
	e.round = round
	for i := range e.batches {
		b := &e.batches[i]
		if round%requestLength == 0 {
			b.firstPrompt = (2*(int(round/requestLength%prompts)+e.rank) + i) * batchRows % prompts
			b.state = embed(b.firstPrompt, batchRows)
		}
		b.x = slices.Clone(b.state)
	}
	for layer, placement := range placements {
		if err := e.runLayer(ctx, group, layer, placement); err != nil {
			return err
		}
	}
	return nil
}

func (e *engine) runLayer(ctx context.Context, group *ep.Group, layer int, placement *ep.Placement) (err error) {
	var steps [2]ep.Step
	for i, b := range e.batches {
		rows := len(b.x) / hidden
		ids, weights := route(layer, b.x)
		if steps[i], err = group.SendDispatch(ep.Batch{
			Tokens:  ep.Host(ep.BF16, b.x, rows, hidden),
			Experts: ep.Host(ep.I32, ids, rows, topK),
			Weights: ep.Host(ep.F32, weights, rows, topK),
			Tag:     e.round*layers + uint64(layer), Placement: placement,
		}); err != nil {
			return err
		}
	}
	for _, step := range steps {
		if err := step.Receive(ctx); err != nil {
			return err
		}
		e.runExperts(layer, step)
		if err := step.SendCombine(); err != nil {
			return err
		}
	}
	for i, step := range steps { // a peer's failure shows here, and the second step must still end
		x := ep.Host(ep.BF16, e.batches[i].x, len(e.batches[i].x)/hidden, hidden)
		err = errors.Join(err, step.CombineAdd(ctx, x, x))
		normalize(e.batches[i].x)
	}
	return err
}

// emit prints a line for each token of the last round, which is a hash of all its bits.
func (e *engine) emit() {
	for i := range e.batches {
		b := &e.batches[i]
		b.state = b.x
		for row := range len(b.x) / hidden {
			hash := fnv.New64a()
			hash.Write(ep.Data[byte](ep.Host(ep.BF16, b.x[row*hidden:][:hidden])))
			fmt.Fprintf(e.tokens, "round %d: prompt %d token %d is %016x\n", e.round, b.firstPrompt+row, e.round%requestLength, hash.Sum64())
		}
	}
}

// report prints a line if the ranks or the tables have changed.
func (e *engine) report(at ep.SyncResult, active []int) {
	if !at.Left && (at.Moved > 0 || !slices.Equal(active, e.active)) {
		fmt.Fprintf(e.events, "round %d: ranks %v, %d experts moved, %d reloaded\n", at.Round, active, at.Moved, len(slices.Concat(at.Lost...)))
	}
	e.active = active
}
