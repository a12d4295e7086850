package harness

import (
	"context"
	"sync"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// peerMappings is the host memory that a rank has mapped from its peers, and not yet let go.
type peerMappings struct{ open sync.Map } // of *notedMapping

func (p *peerMappings) list() (all [][]byte) {
	for m := range p.open.Range {
		all = append(all, m.(*notedMapping).Bytes())
	}
	return all
}

// notingTransport keeps a rank's peerMappings. It is for the simulator only: its links hide [link.GPUSender],
// since no NIC can send from simulated memory.
type notingTransport struct {
	channels.Transport
	mappings *peerMappings
}

func (t notingTransport) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := t.Transport.NewDriver(options)
	if err != nil {
		return nil, err
	}
	return &notingDriver{driver, t.mappings}, nil
}

type notingDriver struct {
	link.Driver
	mappings *peerMappings
}

func (d *notingDriver) Connect(ctx context.Context, rank int, workerAddress []byte, broken func(error)) (link.Link, error) {
	connected, err := d.Driver.Connect(ctx, rank, workerAddress, broken)
	if err != nil {
		return nil, err
	}
	return &notingLink{connected, d.mappings}, nil
}

type notingLink struct {
	link.Link
	mappings *peerMappings
}

func (l *notingLink) Map(descriptor []byte) (link.Mapping, error) {
	mapping, err := l.Link.Map(descriptor)
	if mapping == nil || err != nil {
		return nil, err
	}
	noted := &notedMapping{mapping, l.mappings}
	l.mappings.open.Store(noted, nil)
	return noted, nil
}

type notedMapping struct {
	link.Mapping
	mappings *peerMappings
}

func (m *notedMapping) Close() {
	m.mappings.open.Delete(m)
	m.Mapping.Close()
}
