package ucx

// #include "binding.h"
import "C"

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"unsafe"
)

// mapper maps the memory of peers on this host, through a context and a worker that no peer knows of.
//
// A channel will not do. If a peer's wire-up comes before we connect, UCX makes our endpoint from that
// message, which names only the lanes in use, and no key to shared memory unpacks on it.
type mapper struct {
	mu      sync.Mutex
	context C.ucp_context_h
	worker  C.epm_worker
}

// openMappers gives each mapper one transport. An endpoint with two lanes leaks the first one's segment
// if the peer dies before the second is open.
func (d *driver) openMappers() error {
	if d.config.Way != SHM && d.config.Way != Auto {
		return nil
	}
	have := resources(d.rails[0].context)
	for _, lane := range sharedLanes {
		if !slices.ContainsFunc(have, func(resource string) bool { return strings.HasPrefix(resource, lane) }) {
			continue
		}
		context, err := openContext(map[string]string{"TLS": strings.TrimSuffix(lane, "/"), "NET_DEVICES": "all"})
		if err != nil {
			return err
		}
		m := &mapper{context: context}
		if err := statusError(C.epm_open_worker(context, &d.gates[0], &m.worker)); err != nil {
			closeContext(context)
			return err
		}
		d.mappers = append(d.mappers, m)
	}
	return nil
}

func (m *mapper) close() {
	C.ucp_worker_destroy(m.worker.handle)
	closeContext(m.context)
}

// mapRegion maps a region of the worker at an address.
func (m *mapper) mapRegion(address []byte, theirs descriptor) (*mapping, error) {
	packed := onRail(theirs.Keys, 0)
	if len(packed) == 0 {
		return nil, errors.New("it has no key")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	defer ourCalls()()
	var key C.ucp_rkey_h
	if err := statusError(C.epm_unpack_key(&m.worker, unsafe.Pointer(&address[0]), unsafe.Pointer(&packed[0]), &key)); err != nil {
		return nil, err
	}
	var start unsafe.Pointer
	if err := statusError(C.ucp_rkey_ptr(key, C.uint64_t(theirs.Address), &start)); err != nil {
		C.ucp_rkey_destroy(key)
		return nil, err
	}
	return &mapping{m, key, unsafe.Slice((*byte)(start), theirs.Size)}, nil
}

type mapping struct {
	mapper *mapper
	key    C.ucp_rkey_h
	bytes  []byte
}

func (m *mapping) Bytes() []byte { return m.bytes }

func (m *mapping) Close() {
	m.mapper.mu.Lock()
	defer m.mapper.mu.Unlock()
	defer ourCalls()()
	C.ucp_rkey_destroy(m.key)
}
