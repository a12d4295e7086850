package link

// UnregisteredSender is a Sender that may be able to read any host memory.
type UnregisteredSender interface {
	// SendsUnregistered reports whether it can.
	SendsUnregistered() bool
	// SendUnregistered is Send with the value 0, from memory that the transport knows nothing of.
	SendUnregistered(source []byte, spans []Span, signal int)
}
