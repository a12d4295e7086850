package ucx

import "slices"

// minStripe is the fewest bytes that are worth a channel of their own. A message costs a system call at each end.
const minStripe = 8 << 10

// stripes divides one transfer evenly among a link's channels, since a network may limit each flow. The transfer's
// size is known only as far as its spans have been given.
//
// A transfer takes one channel for each minStripe of its bytes, from the first on. The caller drives the first
// channel's worker, so a small transfer wakes no other thread.
type stripes struct {
	dealt []int // bytes, by channel
	used  int   // the channels before this one have had a message
	bytes int   // dealt to them all

	width, share int // how many channels the transfer takes, and the bytes that each is due
	channel      int // that the next message goes to
}

// expect says how many more bytes are known, beside those that have been dealt.
func (s *stripes) expect(bytes int) {
	total := s.bytes + bytes
	s.width = max(1, min(total/minStripe, len(s.dealt)))
	s.share = (total + s.width - 1) / s.width
}

// room returns how many bytes the next message may hold. It may exceed its channel's share by an eighth, or a
// transfer that is given a row at a time would never get past the smallest messages.
func (s *stripes) room() int {
	return min(max(s.share-s.dealt[s.channel], s.share/8, minStripe), messageBytes)
}

// deal counts a message and returns its channel. The next one goes to the channel that has had the least.
func (s *stripes) deal(bytes int) (channel int) {
	channel = s.channel
	s.dealt[channel] += bytes
	s.used, s.bytes = max(s.used, channel+1), s.bytes+bytes
	s.channel = slices.Index(s.dealt, slices.Min(s.dealt[:s.width]))
	return channel
}

func (s *stripes) reset() {
	clear(s.dealt[:s.used])
	*s = stripes{dealt: s.dealt}
}
