package rendezvous_test

import (
	"testing"

	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/rendezvous/internal/storetest"
)

func TestMemoryKeepsTheContract(t *testing.T) {
	jobs := map[string]rendezvous.Store{}
	storetest.Run(t, func(_ *testing.T, job string) rendezvous.Store {
		if jobs[job] == nil {
			jobs[job] = rendezvous.Memory()
		}
		return jobs[job]
	})
}
