package mesh

import "time"

// A Summoner returns why a peer is waiting for this rank to join an agreement, and since when, or else nil.
// Any goroutine may call it.
type Summoner func() (since time.Duration, why error)

// SetSummoner lets a group speak to this rank's other waits. A nil s ends that.
func (m *Mesh) SetSummoner(group string, s Summoner) {
	if s == nil {
		m.summoners.Delete(group)
		return
	}
	m.summoners.Store(group, s)
}

// Summons returns an [ErrAgreeing] if a wait outside any group should end, lest this rank be dropped.
// That is after a quarter of the timeout, since the wait may be in the background of a rank that will follow.
func (m *Mesh) Summons() error {
	for _, s := range m.summoners.Range {
		if since, why := s.(Summoner)(); why != nil && Now()-since >= m.Timeout()/4 {
			return why
		}
	}
	return nil
}
