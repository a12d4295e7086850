package mesh

import "sync"

// Watch tells one goroutine which peers have news for it: a message of its topic, or a failure.
// The messages stay with their peers until they are taken.
type Watch struct {
	mesh  *Mesh
	topic string
	ready chan struct{}

	mu   sync.Mutex
	news map[*Peer]struct{}
}

// Watch starts to note news of a topic that has no handler, and no other watch.
func (m *Mesh) Watch(topic string) *Watch {
	w := &Watch{mesh: m, topic: topic, ready: make(chan struct{}, 1), news: map[*Peer]struct{}{}}
	m.watches.Store(topic, w)
	return w
}

// Close ends the watch.
func (w *Watch) Close() { w.mesh.watches.Delete(w.topic) }

// Ready has a value when there may be news.
func (w *Watch) Ready() <-chan struct{} { return w.ready }

// News appends the peers that have had news since the last call.
func (w *Watch) News(peers []*Peer) []*Peer {
	w.mu.Lock()
	defer w.mu.Unlock()
	for p := range w.news {
		peers = append(peers, p)
	}
	clear(w.news)
	return peers
}

func (w *Watch) note(p *Peer) {
	w.mu.Lock()
	w.news[p] = struct{}{}
	w.mu.Unlock()
	select {
	case w.ready <- struct{}{}:
	default:
	}
}

// Take returns the peer's oldest message of a topic, if it has one.
func (p *Peer) Take(topic string) (body []byte, found bool) {
	body, more := p.take(topic)
	return body, more == nil
}
