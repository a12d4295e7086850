package ucx

// gpuTransports are of no use: ranks share device windows themselves, and inboxes are in host memory.
const gpuTransports = "cuda_ipc,gdr_copy"

// suggestForLanes gives the settings that decide which lanes UCX's endpoints get.
func (t Transport) suggestForLanes(suggest func(key, value string)) {
	switch t.Way {
	case SHM: // the endpoints are on TCP, where a killed peer cannot jam the worker
		suggest("TLS", "sysv,posix,tcp")
	case RMA: // a put over TCP aborts its target if the sender is killed
		suggest("TLS", "^tcp,cma,"+gpuTransports)
		suggest("MM_ERROR_HANDLING", "y")
	case Auto:
		suggest("TLS", "^cma,"+gpuTransports)
	}
}
