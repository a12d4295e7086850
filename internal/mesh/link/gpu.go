package link

// GPU makes one device's CUDA context current, for a transport that calls the CUDA driver itself.
type GPU interface {
	// Enter ties the goroutine to its thread and makes the context current there, until Leave.
	Enter() SavedContext
	Leave(SavedContext)
}

// SavedContext is what Leave needs to put a thread back as it was.
type SavedContext struct {
	Context     uintptr
	CaptureMode uint32
}

// GPUSender is a Link that may be able to send straight from GPU memory.
type GPUSender interface {
	// SendsFromGPU reports whether it can.
	SendsFromGPU() bool

	// RegisterGPU returns device memory as a source for the senders of any link of this driver that can.
	// The region serves nothing else, and the host must not touch its bytes.
	RegisterGPU(gpu GPU, address uintptr, bytes int) (Region, error)
}

// GPUChecker is a GPUSender that can say why it does not send from GPU memory.
type GPUChecker interface {
	// CheckGPU returns nil if SendsFromGPU is true.
	CheckGPU() error
}

// SplitInboxes is a Link whose peer may be able to write to an inbox that lies in two regions.
type SplitInboxes interface {
	// OpenSplitInbox opens an inbox whose first bytes, the signals among them, are all of head, which is host
	// memory, and whose other bytes are tail, which may be from RegisterGPU. The peer's Sender sees one inbox.
	// A signal says that the NIC has delivered the bytes, and not yet that a running kernel can see them.
	OpenSplitInbox(head, tail Region) (Inbox, error)
}
