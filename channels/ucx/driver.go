package ucx

// #include "binding.h"
import "C"

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/epmesh/epmesh/internal/limits"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

var errClosed = errors.New("the transport is closed")

// driver is the rails, and the workers that each drive them all.
type driver struct {
	config        Transport
	host          host
	rails         []*rail // the first allocates memory
	workers       []*worker
	address       workerAddress
	workerAddress []byte    // the same, encoded
	mappers       []*mapper // one for each kind of shared memory
	orphans       orphans
	local         *local

	nics           []nic        // of all rails
	registered     atomic.Int64 // the bytes from Alloc
	lockedByOthers int          // before the driver opened
	unready        error        // why it has no workers
	sleepsUnbound  bool         // every transport has events

	loopback        *worker // or nil
	loopbackContext C.ucp_context_h

	life    sync.RWMutex // read while connecting
	closed  bool
	holders atomic.Int64 // of the contexts: the driver until it closes, and each region from Alloc

	gateMu    sync.Mutex
	gates     []C.epm_gate // in C memory
	freeGates []int
	usedGates int
}

// workerAddress is what a peer needs in order to connect.
type workerAddress struct {
	Rank     int
	Host     host
	Process  process
	Rails    []railAddress
	Loopback []byte `json:",omitempty"`
}

type railAddress struct {
	railFacts
	Workers [][]byte
}

// decodeAddress reads the address of a peer that must have so many workers.
func decodeAddress(packed []byte, workers int) (a workerAddress, ok bool) {
	err := json.Unmarshal(packed, &a)
	return a, err == nil && len(a.Rails) > 0 && !slices.ContainsFunc(a.Rails, func(r railAddress) bool { return len(r.Workers) != workers })
}

func openDriver(config Transport, here *local, options link.Options) (*driver, error) {
	watchSockets(options.Logger)
	logger.Store(options.Logger)
	defer ourCalls()()
	d := &driver{config: config, host: thisHost(), local: here, lockedByOthers: limits.ReadLocked().Used, sleepsUnbound: true}
	d.holders.Store(1)
	d.gates = unsafe.Slice((*C.epm_gate)(C.calloc(C.EPM_GATES, C.sizeof_epm_gate)), C.EPM_GATES)
	for _, devices := range here.rails {
		if err := d.openRail(devices); err != nil {
			d.Close()
			return nil, err
		}
	}

	// Even opening a worker would spin without locked memory. The driver opens with none, to tell its peers why.
	if d.unready = d.checkLocked(0); d.unready != nil {
		return d, nil
	}

	ours := workerAddress{Rank: options.Rank, Host: d.host, Process: thisProcess()}
	var contexts []C.ucp_context_h
	for _, r := range d.rails {
		contexts, ours.Rails = append(contexts, r.context), append(ours.Rails, railAddress{railFacts: r.railFacts})
	}
	for i := range config.Workers {
		w, addresses, err := openWorker(d, contexts, i == 0)
		if err != nil {
			d.Close()
			return nil, fmt.Errorf("opening worker %d: %w", i, err)
		}
		d.workers = append(d.workers, w)
		for rail, address := range addresses {
			ours.Rails[rail].Workers = append(ours.Rails[rail].Workers, address)
		}
	}
	var err error
	if ours.Loopback, err = d.openLoopback(); err != nil {
		options.Logger.Warn("ranks on this host need a path between their NICs, since UCX has no TCP on loopback", "error", err)
	}
	// Last, since UCX warns of the UCX_ variables that its first worker has no use for.
	if err := d.openMappers(); err != nil {
		d.Close()
		return nil, fmt.Errorf("opening shared memory: %w", err)
	}
	d.address = ours
	d.workerAddress, _ = json.Marshal(ours) // it always encodes
	return d, nil
}

// checkWay refuses a named way that none of a context's transports gives.
func (t Transport) checkWay(have []string) error {
	needed := map[Way][]string{SHM: sharedLanes, TCP: {"tcp/"}, RMA: slices.Concat(sharedLanes, rdmaLanes)}[t.Way]
	if needed == nil || anyHasPrefix(have, needed) {
		return nil
	}
	return fmt.Errorf("transport %v cannot be had: UCX has only %s (UCX_TLS is %q, the devices are %q)",
		t.Way, strings.Join(have, ", "), os.Getenv("UCX_TLS"), t.devices())
}

func (d *driver) Settings() []link.Setting {
	return []link.Setting{
		{Name: "transport", Value: d.config.Way.String()},
		{Name: "UCX version", Value: version()},
		{Name: "Workers", Value: strconv.Itoa(d.config.Workers)},
		{Name: "Channels", Value: strconv.Itoa(d.config.Channels)},
	}
}

func (d *driver) WorkerAddress() []byte { return d.workerAddress }
func (d *driver) InProcess() bool       { return false }

// Poll drives the first worker, and if that has nothing to do, any other whose thread is not at it. Such a thread
// may be waiting for the caller's own core.
func (d *driver) Poll() bool {
	if d.unready != nil {
		return false
	}
	moved := d.workers[0].poll()
	if !moved {
		for _, w := range d.workers[1:] {
			moved = w.tryProgress() || moved
		}
	}
	return moved
}

func (d *driver) Release() {
	if d.unready == nil {
		d.workers[0].release()
	}
}

func (d *driver) Close() {
	d.life.Lock()
	defer d.life.Unlock()
	defer ourCalls()()
	d.closed = true
	for _, w := range d.allWorkers() {
		w.close()
	}
	if d.loopback != nil {
		closeContext(d.loopbackContext)
	}
	for _, m := range d.mappers {
		m.close()
	}
	d.orphans.sweep()
	C.free(unsafe.Pointer(&d.gates[0]))
	d.releaseContexts()
}

func (d *driver) releaseContexts() {
	if d.holders.Add(-1) == 0 {
		for _, r := range d.rails {
			closeContext(r.context)
		}
	}
}
