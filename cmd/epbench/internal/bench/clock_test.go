package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
)

func TestTimedRoundsReadRealOutputsAndAllocateNothing(t *testing.T) {
	t.Run("in Out", func(t *testing.T) { checkTimedRounds(t, false) })
	t.Run("in the caller's buffer", func(t *testing.T) { checkTimedRounds(t, true) })
}

func checkTimedRounds(t *testing.T, copyOut bool) {
	w := Workload{Routing: "skewed", Options: layer.Options{
		CopyOut: copyOut,
		Tokens:  5, Hidden: 128, Experts: 16, TopK: 3, IDType: "int64", DType: "fp8", Combine: "exact", Layout: "batched", Alignment: 1,
	}}
	inputs, err := w.Inputs()
	require.NoError(t, err)
	r, err := harness.Connect(t.Context(), harness.Setup{Ranks: 1, Transport: harness.InProcess, Device: harness.CPU},
		harness.Enrollment{Store: rendezvous.Memory(), Network: &inproc.Network{}})
	require.NoError(t, err)
	defer r.Close()
	l, err := layer.Open(t.Context(), r, w.Options, Routings, false)
	require.NoError(t, err)
	routings := make([]layer.Routing, Routings)
	for i := range routings {
		inputs.Round = i
		routings[i] = inputs.Routing(0)
	}
	require.NoError(t, prepare(t.Context(), l, inputs, routings))

	clock, times := hostClock{r, l}, newTimes(3*Routings)
	assert.Zero(t, testing.AllocsPerRun(5, func() { err = clock.rounds(t.Context(), times, true) }))
	require.NoError(t, err)
	for i, round := range times.round {
		assert.InDelta(t, round, times.dispatch[i]+times.combine[i], 1e-6)
		assert.Positive(t, round)
	}
	for i := range routings {
		_, err := l.Play(t.Context(), i, func(_ *layer.Received, outputs []uint16) { assert.NotContains(t, outputs, uint16(0)) })
		require.NoError(t, err)
	}
}

func TestLogicalBytesCountARepeatedExpertsRowOnce(t *testing.T) {
	o := layer.Options{Hidden: 130, Experts: 5, TopK: 3, DType: "fp8"}
	assert.Equal(t, 3*(130+8)+4*260, logicalBytes(o, layer.Routing{IDs: []int64{4, 4, 1, -1, 4, -1}}, 0, 1))
}
