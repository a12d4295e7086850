package exchange

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/wire"
)

type fakeBlock struct{ closed bool }

func (*fakeBlock) Descriptor() []byte { return nil }
func (b *fakeBlock) Close()           { b.closed = true }

func TestNoInboxIsGivenOutTwiceAndSlabsGoWithTheirLastSession(t *testing.T) {
	l := wire.NewLayout(wire.Shape{Ranks: 4, Experts: 4, TopK: 1, Hidden: 1, MaxTokens: 1, MaxLocal: 1, Areas: 1, Alignment: 1})
	p := pool[*fakeBlock]{layout: l, alloc: func(int) (*fakeBlock, error) { return &fakeBlock{}, nil }}
	lasting, err := p.take()
	require.NoError(t, err)
	seen := map[inbox[*fakeBlock]]bool{*lasting: true}
	for range 100 {
		in, err := p.take()
		require.NoError(t, err)
		require.False(t, seen[*in] || in.memory.closed)
		require.LessOrEqual(t, in.offset+l.InboxBytes, l.PoolBytes)
		require.LessOrEqual(t, p.bytes(), 2*l.PoolBytes)
		seen[*in] = true
		in.Close()
	}
	p.close()
	require.False(t, lasting.memory.closed)
	lasting.Close()
	require.True(t, lasting.memory.closed)
	require.Zero(t, p.bytes())
}
