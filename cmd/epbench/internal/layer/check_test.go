package layer

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
)

func TestCheckerCatchesEveryPlantedFault(t *testing.T) {
	o := Options{Tokens: 9, Hidden: 200, Experts: 4, TopK: 2, IDType: "int16", DType: "fp8", Combine: "exact", Layout: "contiguous", Alignment: 16}
	routing, err := workload.LoadRouting("uniform")
	require.NoError(t, err)
	router, err := routing.Router(workload.Shape{Hidden: o.Hidden, Experts: o.Experts, TopK: o.TopK})
	require.NoError(t, err)
	inputs, gains := Generated{Router: router, Tokens: o.Tokens}, Gains(o.Experts)

	r, err := harness.Connect(t.Context(), harness.Setup{Ranks: 1, Transport: harness.InProcess, Device: harness.CPU},
		harness.Enrollment{Store: rendezvous.Memory(), Network: &inproc.Network{}})
	require.NoError(t, err)
	defer r.Close()
	l, err := Open(t.Context(), r, o, 1, false)
	require.NoError(t, err)
	require.NoError(t, l.Load(inputs))

	// Each fault is planted in the last expert's rows before they are checked, or in its outputs after.
	for want, fault := range map[string]struct {
		rows    func(*Received)
		outputs func([]uint16)
	}{
		"":                    {},
		"tokens name it":      {rows: func(got *Received) { got.Count-- }},
		"received nothing":    {rows: func(got *Received) { got.Expert, got.Count = 0, 0 }},
		"but should be token": {rows: func(got *Received) { got.Sources[1], got.Sources[3] = got.Sources[3], got.Sources[1] }},
		"has wrong values":    {rows: func(got *Received) { got.Rows[len(got.Rows)-1] ^= 1 }},
		"has wrong scales":    {rows: func(got *Received) { got.Scales[len(got.Scales)-1] *= 2 }},
		"is not marked":       {rows: func(got *Received) { got.Padding[len(got.Padding)-1] = 0 }},
		"value 199 of the":    {outputs: func(outputs []uint16) { outputs[len(outputs)-1] ^= 0x8000 }},
		"is NaN":              {outputs: func(outputs []uint16) { outputs[0] = 0x7fc0 }},
	} {
		checker, standIn := NewChecker(o, inputs, gains, []int{0}, 0), o.StandIn(gains)
		y, err := l.Play(t.Context(), 0, func(got *Received, outputs []uint16) {
			standIn(got, outputs)
			seen := Received{got.Expert, got.Count, slices.Clone(got.Rows), slices.Clone(got.Scales), slices.Clone(got.Sources), slices.Clone(got.Padding)}
			if got.Expert == o.Experts-1 && fault.rows != nil {
				fault.rows(&seen)
			}
			if got.Expert == o.Experts-1 && fault.outputs != nil {
				fault.outputs(outputs)
			}
			checker.Rows(&seen)
		})
		require.NoError(t, err)
		require.NoError(t, checker.Result(t.Context(), y))
		assert.Contains(t, checker.Wrong(), want)
		assert.Equal(t, want == "", checker.Wrong() == "", checker.Wrong())
	}
}
