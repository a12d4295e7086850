package ucx

// #include "binding.h"
import "C"

// openLoopback gives a driver of the way Auto that has a NIC one more worker, with only TCP on loopback, and returns
// its address. The channels to peers on this host are on it. They carry nothing unless a mapping fails, and must not
// depend on a path between the host's NICs, whose rails may be apart. No caller polls it, and its thread sleeps.
func (d *driver) openLoopback() (address []byte, err error) {
	if d.config.Way != Auto || len(d.nics) == 0 {
		return nil, nil
	}
	context, err := openContext(Transport{Way: TCP, Devices: loopback}.ucxConfig())
	if err != nil {
		return nil, err
	}
	var addresses [][]byte
	if d.loopback, addresses, err = openWorker(d, []C.ucp_context_h{context}, false); err != nil {
		closeContext(context)
		return nil, err
	}
	d.loopbackContext = context
	return addresses[0], nil
}

// allWorkers returns those on which a message can arrive.
func (d *driver) allWorkers() []*worker {
	if d.loopback == nil {
		return d.workers
	}
	return append([]*worker{d.loopback}, d.workers...)
}
