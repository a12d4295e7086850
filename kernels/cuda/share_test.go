//go:build cudasim

package cuda

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/internal/sim"
	"github.com/epmesh/epmesh/internal/wire"
)

// engineOn returns rank 0's engine of two, on a simulated GPU.
func engineOn(t *testing.T, ordinal int, traits sim.Traits) *engine {
	require.NoError(t, sim.Install())
	t.Cleanup(sim.SetTraits(ordinal, traits))
	gpu, err := Open(ordinal, Config{})
	require.NoError(t, err)
	layout := wire.NewLayout(wire.Shape{Ranks: 2, Experts: 2, TopK: 1, Hidden: 8, MaxTokens: 1, MaxLocal: 1, Areas: 1, Alignment: 1})
	e, err := gpu.NewEngine(device.Setup{Layout: layout})
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, e.Close())
		require.NoError(t, gpu.Close())
	})
	return e.(*engine)
}

// altered returns an engine's descriptor after a change to its handle.
func altered(t *testing.T, e *engine, change func(*sharedHandle)) []byte {
	var handle sharedHandle
	require.NoError(t, json.Unmarshal(e.Share(), &handle))
	change(&handle)
	descriptor, err := json.Marshal(handle)
	require.NoError(t, err)
	return descriptor
}

func onAnotherHost(h *sharedHandle) { h.Host = "another" }

func TestAWindowOnAnotherHostIsImportedWithinOneNVLinkDomain(t *testing.T) {
	owner, importer := engineOn(t, 0, sim.Traits{Fabric: 1}), engineOn(t, 1, sim.Traits{Fabric: 1})
	window, err := importer.Import(altered(t, owner, onAnotherHost), owner.WindowBytes)
	require.NoError(t, err)
	defer window.Close()
	require.Equal(t, "fabric handle", window.Handle())
	probe := make([]byte, wire.ProbeBytes)
	require.NoError(t, importer.Read(probe, window.Address()+uintptr(owner.Probe), importer.stream))
	require.Equal(t, wire.Probe(), probe)
}

func TestAFailedImportSaysWhetherItWasOnlyForBeingOnAnotherHost(t *testing.T) {
	owner := engineOn(t, 0, sim.Traits{Fabric: 1})
	for text, c := range map[string]struct {
		importer sim.Traits
		change   func(*sharedHandle)
		expected bool
	}{
		"the driver gives no fabric handles": {sim.Traits{}, onAnotherHost, true},
		"outside one NVLink domain":          {sim.Traits{Fabric: 2}, onAnotherHost, true},
		"the same IMEX channel":              {sim.Traits{Fabric: 1, NoIMEX: true}, onAnotherHost, false},
		"the owner has no fabric handle":     {sim.Traits{Fabric: 1}, func(h *sharedHandle) { h.Host, h.Fabric = "another", nil }, true},
		"one network namespace":              {sim.Traits{}, func(h *sharedHandle) { h.Ticket.Password = h.Ticket.Socket }, false},
		"too little memory":                  {sim.Traits{}, func(h *sharedHandle) { h.Size = 1 }, false},
	} {
		t.Run(text, func(t *testing.T) {
			_, err := engineOn(t, 1, c.importer).Import(altered(t, owner, c.change), owner.WindowBytes)
			require.ErrorContains(t, err, text)
			require.Equal(t, c.expected, errors.Is(err, device.ErrOtherHost))
		})
	}
}
