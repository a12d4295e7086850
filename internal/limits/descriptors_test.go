package limits

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEachFurtherRailTakesTheDescriptorsOfItsOwnDevices(t *testing.T) {
	const control = 2 // on a further interface
	for rails := 1; rails < 8; rails++ {
		more := func(with func(rails int) Transport) int {
			return with(rails+1).Descriptors(3) - with(rails).Descriptors(3)
		}
		assert.Equal(t, control+4*(workerDescriptors+2*interfaceDescriptors), more(func(rails int) Transport {
			return Transport{Way: "auto", Workers: 4, Channels: 1, Interfaces: rails + 1, Rails: rails}
		}), "interfaces, each with loopback")
		assert.Equal(t, 4*(workerDescriptors+portDescriptors+3*interfaceDescriptors), more(func(rails int) Transport {
			return Transport{Way: "auto", Workers: 4, Channels: 1, Interfaces: 3, RDMAPorts: rails, Rails: rails}
		}), "ports, each with three interfaces")
	}
}
