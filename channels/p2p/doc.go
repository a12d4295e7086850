// Package p2p moves bulk data, such as weights and KV cache, between the ranks of a mesh. It shares the
// channels with any groups there, and needs none.
//
// Each rank opens one [Endpoint], which offers three kinds of transfer:
//
//   - [Endpoint.Isend] and [Endpoint.Irecv] pass messages, which match by rank, tag and order of posting.
//   - [Endpoint.Write] and [Endpoint.Read] move lists of blocks to and from a peer's [Region].
//   - [Endpoint.Broadcast] streams named tensors along a ring of ranks.
//
// Transfers advance in the background, whether or not anybody waits for them.
//
// # Memory
//
// A [Buffer] is a Go slice, GPU memory or part of a region. Memory from [Endpoint.Alloc] is the fast path,
// since the transport reaches it directly. All other memory passes through the endpoint's staging pool.
//
// A buffer belongs to its [Request] until that is done, with or without an error. From then on the
// request does not touch it. Copies of GPU memory are not ordered with the caller's streams: finish the
// work on a buffer before posting it.
//
// # Failures
//
// When a peer dies or closes, its requests fail with channels.ErrGone. A peer that holds up a transfer for
// the mesh's timeout is dropped from the mesh, with channels.ErrTimeout. A message that is not yet matched
// can wait for ever, unless a group needs this rank in Agree: see [Request.Wait].
// After an error, the destination may hold part of the data.
package p2p
