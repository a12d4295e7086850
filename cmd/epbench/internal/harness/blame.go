package harness

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/internal/mesh"
)

const topicLastWords = "bench/last-words"

// lastWords is what a rank that fails tells its peers before it leaves. Messages keep their order, so a
// peer knows the first cause by the time that it sees the rank go, and does not blame the messenger.
type lastWords struct {
	Witness int // the rank that met the failure
	Failure *usage.Failure
	Lost    []int // the ranks that it had given up on
}

func (w *lastWords) err() error {
	return fmt.Errorf("%w (found by rank %d)", w.Failure.Err(), w.Witness)
}

// together runs work as one of the members, all of which then return nil or all an error.
func (r *Rank) together(outer context.Context, job string, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(outer)
	defer cancel(nil)
	var heard atomic.Pointer[lastWords]
	r.control().Handle(topicLastWords, func(_ *mesh.Peer, body []byte) {
		words := new(lastWords)
		if json.Unmarshal(body, words) == nil && words.Failure != nil && heard.CompareAndSwap(nil, words) {
			cancel(words.err())
		}
	})

	err := r.Agree(ctx, Flag("the command", job))
	if err == nil {
		// No rank leaves in good order before all have met, so until then a lost peer ends the work,
		// even work that is not waiting for it.
		working, stop := context.WithCancel(ctx)
		for _, peer := range r.others() {
			go func() {
				select {
				case <-peer.Done():
					if working.Err() == nil {
						cancel(peer.Err())
					}
				case <-working.Done():
				}
			}()
		}
		err = work(ctx)
		stop()
	}
	if err == nil {
		err = r.Meet(ctx)
	}
	if err == nil {
		return nil
	}

	words := heard.Load()
	switch {
	case outer.Err() != nil:
		err = context.Cause(outer)
		words = r.lastWords(fmt.Errorf("rank %d was stopped: %w", r.Rank, err))
	case words != nil:
		err = words.err()
	case errors.Is(err, context.Canceled) && ctx.Err() != nil:
		err = context.Cause(ctx)
		fallthrough
	default:
		words = r.lastWords(err)
	}
	r.say(words)
	return err
}

func (r *Rank) lastWords(err error) *lastWords {
	words := &lastWords{Witness: r.Rank, Failure: usage.Pack(err)}
	for _, peer := range r.others() {
		if peer.Err() != nil {
			words.Lost = append(words.Lost, peer.Rank)
		}
	}
	return words
}

// say passes last words on, and hangs up on the ranks that were lost, for which closing would otherwise wait.
func (r *Rank) say(words *lastWords) {
	for _, peer := range r.others() {
		peer.Send(topicLastWords, mesh.Encode(words))
	}
	for _, rank := range words.Lost {
		if rank != r.Rank {
			_ = r.Mesh.Disconnect(rank) // refuses only a number that is no rank's
		}
	}
}
