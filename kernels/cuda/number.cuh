// A sender numbers its own slots, and pushes each peer its header, counts and records.
//
// A key is a rank or a replica. A block marks each (key, token) of a chunk of tokens in a bitmap, so that a
// population count gives a token's place among those with the same key: its record's number for a rank, and
// its position for a replica. A batch of several chunks carries each key's count from one to the next.
#pragma once

#include "placement.cuh"
#include "rows.cuh"

namespace epm {

constexpr uint32_t kBitmapWords = 1024 * EPM_THREAD_SLOTS;  // it later holds a word for each slot of a chunk
constexpr uint32_t kCarryShift = 17;  // a carry is the chunk that it is for, then the count

EPM_INLINE int64_t read_id(const epm_args& a, uint32_t index) {
  if (a.id_type == EPM_I64) return at<int64_t>(a.ids)[index];
  if (a.id_type == EPM_I16) return at<int16_t>(a.ids)[index];
  const int32_t bits = at<int32_t>(a.ids)[index];
  return a.id_type == EPM_U32 && bits != -1 ? int64_t{static_cast<uint32_t>(bits)} : int64_t{bits};
}

// Returns the expert that an id names, or kNone. A bad id counts as empty, and one of them is reported.
EPM_INLINE uint32_t check_id(const epm_args& a, int64_t id, uint32_t index) {
  if (id >= -1 && id < a.experts) return id;
  if (!atomicExch(&at<epm_area>(a.state)->refusal_claimed, 1u)) {
    store_now(&at<epm_status>(a.status)->bad_id, static_cast<uint64_t>(id));
    store_release(a.status + offsetof(epm_status, bad_slot),
                  1 + index / a.topk * EPM_MAX_TOPK + index % a.topk);
  }
  return kNone;
}

// A bitmap for a range of keys. Each key has a word for every 32 tokens, and then one for its count before
// them.
struct Bitmap {
  uint32_t* words;
  uint32_t stride, first_key, keys;

  EPM_INLINE bool has(uint32_t key) const { return key - first_key < keys; }
  EPM_INLINE uint32_t* of(uint32_t key) const { return words + (key - first_key) * stride; }

  // Returns whether the bit was clear.
  EPM_INLINE bool mark(uint32_t key, uint32_t token) const {
    const uint32_t bit = 1u << token % 32;
    return !(atomicOr(of(key) + token / 32, bit) & bit);
  }

  EPM_INLINE uint32_t count(uint32_t key, uint32_t whole_words) const {
    uint32_t sum = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < whole_words; i++) sum += __popc(of(key)[i]);
    return sum;
  }

  EPM_INLINE uint32_t place(uint32_t key, uint32_t token) const {
    return of(key)[stride - 1] + count(key, token / 32) +
           __popc(of(key)[token / 32] & ((1u << token % 32) - 1));
  }
};

// One block's work on one chunk. Thread t has the slots t, t + blockDim.x, and so on.
class Chunk {
 public:
  // inboxes has each rank's inbox for us, or 0 if it is masked, once the block has passed a barrier.
  EPM_INLINE Chunk(const epm_args& a, const uint64_t* inboxes, uint32_t tokens, uint32_t number)
      : a(a),
        placement_(a),
        inboxes_(inboxes),
        number_(number),
        first_token_(number * a.chunk_tokens),
        tokens_(min(a.chunk_tokens, tokens - first_token_)),
        last_(first_token_ + tokens_ == tokens) {}

  EPM_INLINE void run() {
    __shared__ uint32_t words[kBitmapWords];
    const uint32_t replicas = placement_.head->replicas, keys = a.ranks + replicas;
    route(replicas);
    const uint32_t stride = divide_up(tokens_, 32) + 1, at_once = kBitmapWords / stride;
#pragma unroll 1
    for (uint32_t key = 0; key < keys; key += at_once)
      number(Bitmap{words, stride, key, min(at_once, keys - key)});
    push_records(words);
  }

 private:
  EPM_INLINE uint32_t slot(uint32_t i) const { return threadIdx.x + i * blockDim.x; }
  EPM_INLINE bool real(uint32_t i) const { return slot(i) < tokens_ * a.topk; }
  EPM_INLINE uint32_t in_batch(uint32_t i) const { return first_token_ * a.topk + slot(i); }

  // Each loop has all of a thread's loads in flight together.
  EPM_INLINE void route(uint32_t replicas) {
    int64_t id[EPM_THREAD_SLOTS];
#pragma unroll
    for (uint32_t i = 0; i < EPM_THREAD_SLOTS; i++) id[i] = real(i) ? read_id(a, in_batch(i)) : -1;
#pragma unroll
    for (uint32_t i = 0; i < EPM_THREAD_SLOTS; i++) {
      token_[i] = slot(i) / a.topk, replica_[i] = check_id(a, id[i], in_batch(i));
      if (replica_[i] != kNone && replicas != a.experts)
        replica_[i] = placement_.choose(a, first_token_ + token_[i], replica_[i]);
    }
#pragma unroll
    for (uint32_t i = 0; i < EPM_THREAD_SLOTS; i++) {
      route_[i] = replica_[i] == kNone ? kNone : placement_.routes[replica_[i]];
      weight_[i] = replica_[i] == kNone || !a.weights ? 0.0f : at<float>(a.weights)[in_batch(i)];
    }
  }

  EPM_INLINE void number(const Bitmap bitmap) {
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < bitmap.keys * bitmap.stride; i += blockDim.x) bitmap.words[i] = 0;
    __syncthreads();

    // Mark the tokens. Of a token's slots on one rank, the first to get here answers for its record.
#pragma unroll
    for (uint32_t i = 0; i < EPM_THREAD_SLOTS; i++) {
      if (route_[i] == kNone) continue;
      if (bitmap.has(high_of(route_[i])) && bitmap.mark(high_of(route_[i]), token_[i])) leads_ |= 1 << i;
      if (bitmap.has(a.ranks + replica_[i])) bitmap.mark(a.ranks + replica_[i], token_[i]);
    }
    __syncthreads();

    // Count each key.
#pragma unroll 1
    for (uint32_t key = bitmap.first_key + threadIdx.x; bitmap.has(key); key += blockDim.x) {
      bitmap.of(key)[bitmap.stride - 1] = pass_count_on(key, bitmap.count(key, bitmap.stride - 1));
    }
    __syncthreads();

    // Read off each slot's numbers.
#pragma unroll
    for (uint32_t i = 0; i < EPM_THREAD_SLOTS; i++) {
      if (route_[i] == kNone) continue;
      if (bitmap.has(high_of(route_[i]))) record_[i] = bitmap.place(high_of(route_[i]), token_[i]);
      if (bitmap.has(a.ranks + replica_[i])) position_[i] = bitmap.place(a.ranks + replica_[i], token_[i]);
    }
    __syncthreads();
  }

  // Returns a key's count in the chunks before, and gives the sum to the next chunk, or from the last to the
  // key's rank. Chunks are taken in order by blocks that are running, so the one before always gets there.
  EPM_INLINE uint32_t pass_count_on(uint32_t key, uint32_t count) const {
    uint32_t* carry = at<uint32_t>(a.carries) + key;
    uint32_t before = 0;
    if (number_ > 0) {
      while ((before = load_fresh(carry)) >> kCarryShift != number_) __nanosleep(20);
      before &= (1 << kCarryShift) - 1;
    }
    count += before;
    if (number_ > 0 || !last_) store_now(carry, last_ ? 0 : (number_ + 1) << kCarryShift | count);
    if (!last_) return before;

    if (key < a.ranks) {
      if (inboxes_[key])
        *at<epm_header>(inboxes_[key] + a.header_at) = {count, placement_.held[key], a.tag,
                                                        placement_.head->hash ^ a.variant};
    } else {
      const uint32_t route = placement_.routes[key - a.ranks];
      if (inboxes_[high_of(route)])
        at<uint32_t>(inboxes_[high_of(route)] + a.counts_at)[low_of(route)] = count;
    }
    return before;
  }

  EPM_INLINE uint32_t* record_at(uint32_t rank_and_record) const {
    return at<uint32_t>(inboxes_[high_of(rank_and_record)] + a.records_at) +
           low_of(rank_and_record) * a.record_words;
  }

  // A slot has a word in each of its token's records, so the token's threads write a record side by side.
  EPM_INLINE void push_records(uint32_t* records) const {
#pragma unroll
    for (uint32_t i = 0; i < EPM_THREAD_SLOTS; i++) {
      if (!real(i)) continue;
      at<epm_slot>(a.slots)[in_batch(i)] = {route_[i], position_[i], weight_[i], record_[i]};
      const bool leads = leads_ >> i & 1 && !a.count_only && inboxes_[high_of(route_[i])];
      records[slot(i)] = leads ? pair_of(high_of(route_[i]), record_[i]) : kNone;
      if (leads) *record_at(pair_of(high_of(route_[i]), record_[i])) = first_token_ + token_[i];
    }
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < EPM_THREAD_SLOTS; i++) {
      if (!real(i)) continue;
      const uint32_t first = token_[i] * a.topk, word = 1 + slot(i) - first;
#pragma unroll 4
      for (uint32_t other = first; other < first + a.topk; other++) {
        const uint32_t record = records[other];
        if (record == kNone) continue;
        const bool there = high_of(record) == high_of(route_[i]);
        record_at(record)[word] = there ? pair_of(low_of(route_[i]), position_[i]) : kNone;
        if (there && a.local) record_at(record)[word + a.topk] = __float_as_uint(weight_[i]);
      }
    }
  }

  const epm_args& a;
  const Placement placement_;
  const uint64_t* inboxes_;
  const uint32_t number_, first_token_, tokens_;
  const bool last_;

  uint32_t token_[EPM_THREAD_SLOTS], replica_[EPM_THREAD_SLOTS], route_[EPM_THREAD_SLOTS];
  uint32_t record_[EPM_THREAD_SLOTS] = {}, position_[EPM_THREAD_SLOTS] = {};
  float weight_[EPM_THREAD_SLOTS];
  uint32_t leads_ = 0;  // a bit for each slot
};

// Each of the numbering blocks calls this. An empty batch is one chunk, since peers need its counts too.
EPM_INLINE void number_slots(const epm_args& a, uint32_t tokens) {
  __shared__ uint64_t inboxes[EPM_MAX_RANKS];
  __shared__ uint32_t ticket;
#pragma unroll 1
  for (uint32_t rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) {
    const uint64_t inbox = peer_of(a, rank).their_inbox;
    inboxes[rank] = load_fresh(&peer_of(a, rank).session) ? inbox : 0;
  }

  const uint32_t chunks = max(1u, divide_up(tokens, a.chunk_tokens));
#pragma unroll 1
  for (uint32_t chunk = 0; chunk < chunks; chunk++) {
    if (chunk > 0) __syncthreads();
    if (a.numbering_blocks > 1) {
      // Every block but the one with the last chunk ends by drawing a spare ticket. The last resets the
      // counter.
      if (threadIdx.x == 0)
        ticket = atomicInc(&at<epm_area>(a.state)->next_chunk, chunks + a.numbering_blocks - 2);
      __syncthreads();
      if ((chunk = ticket) >= chunks) break;
    }
    Chunk(a, inboxes, tokens, chunk).run();
  }
}

}  // namespace epm
