// Package ep dispatches tokens to the experts of a mixture-of-experts layer, wherever they are in a
// group of ranks, and combines the experts' outputs.
//
// Open a [Group] on a connected mesh, once for all layers. Then each layer is one step:
//
//	step, err := group.Dispatch(ctx, ep.Batch{Tokens: x, Experts: ids, Weights: w})
//	runExperts(step.Out(), step.In(), step.Counts())
//	err = step.Combine(ctx, y)
//
// Every active rank takes every step, with no tokens if it has none, and all make their calls in one
// order. To compute while rows travel, use [Group.SendDispatch] and [Step.SendCombine]; two steps may
// be in flight.
//
// A batch too long for the group's buffers is streamed to tensors of the caller's, with [Group.Route],
// [Group.DispatchAlong] and [Group.CombineAlong]. The same [Routes] serve a backward pass.
//
// # Results
//
// A result has the same bits on every device and transport. With [Exact] it also has the same bits for
// any number of ranks and any placement. A rank's rows are sorted by expert, then source rank, then token.
//
// # Failures
//
// A batch that is refused sends nothing and uses up no step. When a peer fails, the step goes on without
// it: [Step.Combine] fills its result and returns a [*PartialError], and the peer is masked from then on.
// [Group.Agree] brings the survivors back in line, and [Group.Activate] admits new ranks.
//
// A group that is opened with [Join] does all that by itself, and moves weights and rebalances too, in one call
// between rounds of steps: [Member.Sync].
//
// # On a GPU
//
// The calls of a step only enqueue kernels on the batch's stream, so they can be captured in a CUDA graph.
// What goes wrong later is kept for [Group.Status].
package ep
