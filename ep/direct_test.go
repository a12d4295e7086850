//go:build cgo

package ep_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

func init() {
	transports["direct"] = func() channels.Transport { return direct{&inproc.Network{Copy: true}} }
}

// direct stands in for a NIC that reads GPU memory: it fetches each span from device 0 as it sends it.
type direct struct{ channels.Transport }

func (d direct) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := d.Transport.NewDriver(options)
	return directDriver{driver}, err
}

type directDriver struct{ link.Driver }

func (d directDriver) Connect(ctx context.Context, rank int, workerAddress []byte, broken func(error)) (link.Link, error) {
	inner, err := d.Driver.Connect(ctx, rank, workerAddress, broken)
	return directLink{inner, d.Driver, broken}, err
}

type directLink struct {
	link.Link
	driver link.Driver
	broken func(error)
}

func (directLink) SendsFromGPU() bool { return true }

type gpuRegion struct {
	link.Region // where spans are fetched to
	context     *launcher.Context
	stream      uintptr
	address     uintptr
}

func (l directLink) RegisterGPU(gpu link.GPU, address uintptr, bytes int) (_ link.Region, err error) {
	r := &gpuRegion{address: address}
	driver, _ := launcher.Load(internalKey)
	if r.context, err = driver.Open(0); err != nil {
		return nil, err
	}
	saved := gpu.Enter()
	current, _ := driver.Current()
	gpu.Leave(saved)
	if current != r.context.Handle() {
		return nil, errors.New("Enter did not make the GPU's context current")
	}
	if r.stream, err = r.context.CreateStream(); err != nil {
		return nil, err
	}
	r.Region, err = l.driver.Alloc(bytes)
	return r, err
}

func (r *gpuRegion) Close() {
	_ = r.context.DestroyStream(r.stream)
	r.context.Close()
	r.Region.Close()
}

func (l directLink) OpenSender(descriptor []byte) (link.Sender, error) {
	sender, err := l.Link.OpenSender(descriptor)
	return directSender{sender, l.broken}, err
}

type directSender struct {
	link.Sender
	broken func(error)
}

func (o directSender) Send(source link.Region, spans []link.Span, signal int, value uint64) {
	if r, onGPU := source.(*gpuRegion); onGPU {
		var err error
		gpu := r.context.Relaxed()
		for _, s := range spans {
			err = errors.Join(err, gpu.CopyToHost(r.Bytes()[s.From:][:s.Bytes], r.address+uintptr(s.From), r.stream))
		}
		if err = errors.Join(err, gpu.SynchronizeStream(r.stream)); err != nil {
			go o.broken(err)
			return
		}
	}
	o.Sender.Send(source, spans, signal, value)
}

func TestATransportThatCanSendsStraightFromTheDeviceWindow(t *testing.T) {
	onBackends(t, []string{"device/direct"}, func(t *testing.T, b backend) {
		for _, mode := range []ep.CombineMode{ep.Exact, ep.Local} {
			config := small
			config.Combine = mode
			c := newCluster(t, b, config, 3)
			c.open(0, 1, 2)
			c.rounds(3)
			c.each(func(r *rank) {
				stats, err := r.group.Stats()
				require.NoError(r, err)
				require.Equal(r, "inproc-direct", stats.Peers[0].Way)
			})
			c.close()
		}
	})
}
