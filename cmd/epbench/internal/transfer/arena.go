package transfer

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"

	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
)

// arena is one rank's blocks. It has a region on each device, and blocks are dealt to them in turn.
type arena struct {
	endpoint *p2p.Endpoint
	devices  []*harness.Device
	memory   []harness.Buffer
	regions  []*p2p.Region
}

// openArena takes the GPUs that follow the rank's own. All that it opens closes with the rank.
func openArena(r *harness.Rank, spec Spec) (*arena, error) {
	a := &arena{devices: []*harness.Device{r.Device}}
	var config p2p.Config
	if first := r.Device.GPU; first != nil {
		gpus, err := harness.CountGPUs(r.Setup.Device)
		if err != nil {
			return nil, err
		}
		config.Devices = []p2p.Device{first}
		for i := 1; i < spec.Devices; i++ {
			d, err := harness.OpenDevice(r.Setup, (first.Ordinal()+i)%gpus)
			if err != nil {
				return nil, err
			}
			r.OnClose(d.Close)
			a.devices, config.Devices = append(a.devices, d), append(config.Devices, d.GPU)
		}
	}
	var err error
	if a.endpoint, err = p2p.Open(r.Mesh, config); err != nil {
		return nil, err
	}
	most := 0
	for _, of := range spec.sizes() {
		most = max(most, of.block*((of.batch+len(a.devices)-1)/len(a.devices)))
	}
	for _, d := range a.devices {
		if err := a.addRegion(d, spec.Memory, most); err != nil {
			return nil, err
		}
	}
	return a, nil
}

func (a *arena) addRegion(d *harness.Device, kind string, size int) (err error) {
	var region *p2p.Region
	memory := harness.Buffer{Size: size}
	switch {
	case d.GPU != nil:
		if memory, err = d.Alloc(size); err == nil {
			region, err = a.endpoint.Register(p2p.OnDevice(d.GPU, memory.Address, size))
		}
	case kind == "go":
		region, err = a.endpoint.Register(p2p.Host(make([]byte, size)))
	default:
		region, err = a.endpoint.Alloc(size)
	}
	if err != nil {
		return err
	}
	memory.Host = region.Bytes()
	a.memory, a.regions = append(a.memory, memory), append(a.regions, region)
	return nil
}

func deal(block, blockBytes, devices int) (device, offset int) {
	return block % devices, block / devices * blockBytes
}

func (a *arena) block(i, blockBytes int) p2p.Buffer {
	device, offset := deal(i, blockBytes, len(a.regions))
	return a.regions[device].Buffer().Slice(offset, blockBytes)
}

// pattern names the bytes that one rank holds for one check.
type pattern struct {
	seed        uint64
	rank, check int
}

func (p pattern) fill(data []byte, block int) {
	var key [32]byte
	for i, n := range []uint64{p.seed, uint64(p.rank), uint64(p.check), uint64(block)} {
		binary.LittleEndian.PutUint64(key[8*i:], n)
	}
	_, _ = rand.NewChaCha8(key).Read(data) // it never fails
}

// load writes a pattern to the blocks, or with inverted, bytes that all differ from it.
func (a *arena) load(of size, p pattern, inverted bool) error {
	data := make([]byte, of.block)
	for i := range of.batch {
		if p.fill(data, i); inverted {
			for k := range data {
				data[k] = ^data[k]
			}
		}
		device, offset := deal(i, of.block, len(a.devices))
		if err := a.devices[device].Write(a.memory[device].Slice(offset, of.block), data); err != nil {
			return err
		}
	}
	return nil
}

// differs returns the first block that does not hold the pattern, or -1.
func (a *arena) differs(of size, p pattern) (int, error) {
	want, scratch := make([]byte, of.block), []byte(nil)
	for i := range of.batch {
		device, offset := deal(i, of.block, len(a.devices))
		got, err := a.devices[device].Read(a.memory[device].Slice(offset, of.block), &scratch)
		if p.fill(want, i); err != nil || !bytes.Equal(want, got) {
			return i, err
		}
	}
	return -1, nil
}
