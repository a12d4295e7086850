package exchange

import "github.com/epmesh/epmesh/internal/mesh/link"

// SendsFromAnywhere reports whether the peer is sent copies, and PushFrom may be used for them.
func (p *Session) SendsFromAnywhere() bool {
	sender, ok := p.sender.(link.UnregisteredSender)
	return ok && sender.SendsUnregistered()
}

// PushFrom is Push for rows in the caller's memory, which must stay as it is until LetGoOfRows.
func (p *Session) PushFrom(memory []byte, word int) {
	spans := &p.g.spans
	p.sender.(link.UnregisteredSender).SendUnregistered(memory, spans.Rows, word)
	spans.Rows, p.g.lent = spans.Rows[:0], true
}

// LetGoOfRows returns when no channel reads what PushFrom was given. It has to wait only if a peer has failed
// or the call was given up, and drops a peer that takes nothing.
func (g *Group) LetGoOfRows() {
	var reading []*Session
	for rank := 0; g.lent && rank < len(g.sessions); rank++ {
		if p := g.sessions[rank].Load(); p != nil && p.sending() {
			reading = append(reading, p)
		}
	}
	g.flush(reading)
	g.lent = false
}
