package ucx

import "github.com/epmesh/epmesh/internal/mesh/link"

// SendsUnregistered is true on TCP, where the kernel copies. For a NIC, UCX would register the memory and keep it so.
func (o *sender) SendsUnregistered() bool { return o.link.CopyWay() == TCP.String() }

func (o *sender) SendUnregistered(source []byte, spans []link.Span, signal int) {
	o.Send(&region{bytes: source}, spans, signal, 0)
}
