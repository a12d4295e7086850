package ep_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// clogged is a transport on which rank 0's rows from unregistered memory stay queued until the link is closed.
type clogged struct {
	channels.Transport
	queued *atomic.Bool
}

func (c clogged) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := c.Transport.NewDriver(options)
	if options.Rank != 0 {
		return driver, err
	}
	return cloggedDriver{driver, c.queued}, err
}

type cloggedDriver struct {
	link.Driver
	queued *atomic.Bool
}

func (d cloggedDriver) Connect(ctx context.Context, rank int, address []byte, broken func(error)) (link.Link, error) {
	inner, err := d.Driver.Connect(ctx, rank, address, broken)
	return cloggedLink{inner, d.queued}, err
}

type cloggedLink struct {
	link.Link
	queued *atomic.Bool
}

func (l cloggedLink) OpenSender(descriptor []byte) (link.Sender, error) {
	inner, err := l.Link.OpenSender(descriptor)
	return cloggedSender{inner, l.queued}, err
}

func (l cloggedLink) Close() {
	l.Link.Close()
	l.queued.Store(false)
}

type cloggedSender struct {
	link.Sender
	queued *atomic.Bool
}

func (cloggedSender) SendsUnregistered() bool                     { return true }
func (o cloggedSender) SendUnregistered([]byte, []link.Span, int) { o.queued.Store(true) }
func (o cloggedSender) Idle() bool                                { return !o.queued.Load() }

func TestNoChannelReadsTheCallersOutputsAfterACombineThatAPeerGaveUp(t *testing.T) {
	var queued atomic.Bool
	c := newCluster(t, plainBackend(), chunked, 2)
	c.transport = clogged{&inproc.Network{Copy: true}, &queued}
	c.open(0, 1)
	l := c.layerOf(2, 2)
	c.each(func(r *rank) {
		f := r.newFlight(l)
		require.NoError(r, f.route(0))
		require.NoError(r, f.deliver())
		_ = r.group.CombineAlong(r.ctx, f.routes, f.returning()) // rank 0 may or may not have had all its rows
		if r.number == 0 {
			require.False(r, queued.Load())
			return
		}
		require.True(r, queued.Load())
		require.NoError(r, r.group.Mask(0))
	})
}
