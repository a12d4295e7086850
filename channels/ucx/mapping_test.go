package ucx

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/mesh/link"
)

func TestBothTheFirstAndTheLastToConnectCanMap(t *testing.T) {
	for _, way := range []Way{SHM, Auto} {
		drivers := []link.Driver{newDriver(t, Transport{Way: way}), newDriver(t, Transport{Way: way})}
		var links []link.Link
		for rank, d := range drivers {
			l, err := d.Connect(t.Context(), 1-rank, drivers[1-rank].WorkerAddress(), func(error) {})
			require.NoError(t, err)
			t.Cleanup(l.Close)
			links = append(links, l)
		}
		for rank, l := range links {
			theirs, err := drivers[1-rank].Alloc(4096)
			require.NoError(t, err)
			t.Cleanup(theirs.Close)
			theirs.Bytes()[7] = 42
			mapped, err := l.Map(theirs.Descriptor())
			require.NoError(t, err)
			require.NotNil(t, mapped, "%v, rank %d", way, rank)
			assert.EqualValues(t, 42, mapped.Bytes()[7])
			mapped.Close()
		}
	}
}

func TestMappingSurvivesReconnectingInAnyOrder(t *testing.T) {
	transport := Transport{Way: SHM, Channels: 2}
	drivers := []link.Driver{newDriver(t, transport), newDriver(t, transport)}
	for round, first := range []int{0, 0, 1, 1, 0, 1} {
		var links [2]link.Link
		for _, rank := range []int{first, 1 - first} {
			var err error
			links[rank], err = drivers[rank].Connect(t.Context(), 1-rank, drivers[1-rank].WorkerAddress(), func(error) {})
			require.NoError(t, err, "round %d", round)
		}
		for rank, l := range links {
			theirs, err := drivers[1-rank].Alloc(4096)
			require.NoError(t, err)
			mapped, err := l.Map(theirs.Descriptor())
			require.NoError(t, err, "round %d, rank %d", round, rank)
			theirs.Bytes()[7] = 42
			assert.EqualValues(t, 42, mapped.Bytes()[7])
			mapped.Close()
			theirs.Close()
		}
		links[0].Close()
		links[1].Close()
	}
}
