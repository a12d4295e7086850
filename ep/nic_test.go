//go:build cgo

package ep_test

import (
	"context"
	"errors"
	"sync"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/internal/mesh/link"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

func init() {
	transports["direct"] = func() channels.Transport { return newNIC() }
}

// nic stands in for a network that reads and writes GPU memory. Set its fields before any rank connects.
type nic struct {
	*inproc.Network
	// before, if set, sees each call of Send, and loses all of it by returning false.
	before func(*put) bool
	// refusal, if set, is what RegisterGPU returns.
	refusal error
	// unable, if set, is why it has nothing to do with GPU memory.
	unable error

	tails sync.Map // of splitInbox, by its descriptor
}

func newNIC() *nic { return &nic{Network: &inproc.Network{Copy: true}} }

// put is one call of Send, with the bytes that it has read.
type put struct {
	from, to int // ranks
	fromGPU  bool
	pieces   []piece
	word     int
	signal   uint64
	failure  error // if set, it breaks the channel
}

type piece struct {
	at    int
	toGPU bool
	bytes []byte
}

func (n *nic) NewDriver(options link.Options) (link.Driver, error) {
	driver, err := n.Network.NewDriver(options)
	return nicDriver{driver, n, options.Rank}, err
}

type nicDriver struct {
	link.Driver
	nic  *nic
	rank int
}

func (d nicDriver) Connect(ctx context.Context, rank int, workerAddress []byte, broken func(error)) (link.Link, error) {
	inner, err := d.Driver.Connect(ctx, rank, workerAddress, broken)
	return &nicLink{inner, d.nic, d.rank, rank, broken}, err
}

type nicLink struct {
	link.Link
	nic        *nic
	rank, peer int
	broken     func(error)
}

func (l *nicLink) SendsFromGPU() bool { return l.CheckGPU() == nil }
func (l *nicLink) CheckGPU() error    { return l.nic.unable }

// gpuRegion has no bytes that the host can touch.
type gpuRegion struct {
	link.Region
	address uintptr

	mu      sync.Mutex
	context *launcher.Context // nil once it is closed
	stream  uintptr
}

// accessGPU copies on a stream. The simulator has a NIC's own way in, which takes its place.
var accessGPU = func(r *gpuRegion, at int, bytes []byte, write bool) (err error) {
	if write {
		err = r.context.CopyToDevice(r.address+uintptr(at), bytes, r.stream)
	} else {
		err = r.context.CopyToHost(bytes, r.address+uintptr(at), r.stream)
	}
	return errors.Join(err, r.context.SynchronizeStream(r.stream))
}

func (r *gpuRegion) access(at int, bytes []byte, write bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.context == nil && write { // a rank may free the inbox of one that it has given up on
		return nil
	}
	return accessGPU(r, at, bytes, write)
}

func (l *nicLink) RegisterGPU(gpu link.GPU, address uintptr, _ int) (link.Region, error) {
	if l.nic.refusal != nil {
		return nil, l.nic.refusal
	}
	driver, _ := launcher.Load(internalKey)
	saved := gpu.Enter()
	current, _ := driver.Current()
	gpu.Leave(saved)
	for ordinal := range driver.Count() {
		context, err := driver.Open(ordinal)
		if err != nil {
			return nil, err
		}
		if context.Handle() == current {
			r := &gpuRegion{address: address, context: context.Relaxed()}
			r.stream, err = r.context.CreateStream()
			return r, err
		}
		context.Close()
	}
	return nil, errors.New("Enter did not make the GPU's context current")
}

func (r *gpuRegion) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = r.context.DestroyStream(r.stream)
	r.context.Close()
	r.context = nil
}

type splitInbox struct {
	headBytes int
	tail      *gpuRegion
}

func (l *nicLink) OpenSplitInbox(head, tail link.Region) (link.Inbox, error) {
	l.nic.tails.Store(string(head.Descriptor()), splitInbox{len(head.Bytes()), tail.(*gpuRegion)})
	return l.OpenInbox(head)
}

func (l *nicLink) OpenSender(descriptor []byte) (link.Sender, error) {
	inner, err := l.Link.OpenSender(descriptor)
	found, _ := l.nic.tails.Load(string(descriptor))
	split, _ := found.(splitInbox)
	return &nicSender{inner, l, split}, err
}

type nicSender struct {
	link.Sender
	link *nicLink
	splitInbox
}

// loose is bytes as a source for the link underneath.
type loose struct {
	link.Region
	bytes []byte
}

func (r loose) Bytes() []byte { return r.bytes }

func (o *nicSender) Send(source link.Region, spans []link.Span, word int, signal uint64) {
	onGPU, fromGPU := source.(*gpuRegion)
	p := put{from: o.link.rank, to: o.link.peer, fromGPU: fromGPU, word: word, signal: signal}
	var err error
	for _, s := range spans {
		read := piece{s.To, o.tail != nil && s.To >= o.headBytes, make([]byte, s.Bytes)}
		if p.pieces = append(p.pieces, read); fromGPU {
			err = errors.Join(err, onGPU.access(s.From, read.bytes, false))
		} else {
			copy(read.bytes, source.Bytes()[s.From:][:s.Bytes])
		}
	}
	if before := o.link.nic.before; before != nil && !before(&p) {
		return
	}
	for _, s := range p.pieces {
		if s.toGPU {
			err = errors.Join(err, o.tail.access(s.at-o.headBytes, s.bytes, true))
		} else {
			o.Sender.Send(loose{bytes: s.bytes}, []link.Span{{To: s.at, Bytes: len(s.bytes)}}, word, 0)
		}
	}
	if err = errors.Join(err, p.failure); err != nil {
		go o.link.broken(err)
		return
	}
	o.Sender.Send(nil, nil, word, signal)
}
