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

// driver is one UCP context with its workers.
type driver struct {
	config        Transport
	host          host
	context       C.ucp_context_h
	workers       []*worker
	workerAddress []byte
	mappers       []*mapper // one for each kind of shared memory
	orphans       orphans
	local         *local

	nics           []nic
	registered     atomic.Int64 // the bytes from Alloc
	lockedByOthers int          // before the driver opened
	unready        error        // why it has no workers
	sleepsUnbound  bool         // every transport has events

	loopback        *worker // or nil
	loopbackContext C.ucp_context_h

	life    sync.RWMutex // read while connecting
	closed  bool
	holders atomic.Int64 // of the context: the driver until it closes, and each region from Alloc

	gateMu    sync.Mutex
	gates     []C.epm_gate // in C memory
	freeGates []int
	usedGates int
}

// workerAddress is what a peer needs in order to connect.
type workerAddress struct {
	Host     host
	Process  process
	Workers  [][]byte
	Loopback []byte `json:",omitempty"`
}

func openDriver(config Transport, options link.Options) (*driver, error) {
	watchSockets(options.Logger)
	logger.Store(options.Logger)
	defer ourCalls()()
	d := &driver{config: config, host: thisHost(), lockedByOthers: limits.ReadLocked().Used}
	if err := d.startContext(options.Logger); err != nil {
		return nil, fmt.Errorf("transport %v cannot be had: %w", config.Way, err)
	}
	have := resources(d.context)
	d.sleepsUnbound = allWake(have)
	d.holders.Store(1)
	d.gates = unsafe.Slice((*C.epm_gate)(C.calloc(C.EPM_GATES, C.sizeof_epm_gate)), C.EPM_GATES)
	if err := d.checkWay(have); err != nil {
		d.Close()
		return nil, err
	}

	// Even opening a worker would spin without locked memory. The driver opens with none, to tell its peers why.
	if d.unready = d.checkLocked(0); d.unready != nil {
		return d, nil
	}

	ours := workerAddress{Host: d.host, Process: thisProcess()}
	for i := range config.Workers {
		w, address, err := openWorker(d, d.context, i == 0)
		if err != nil {
			d.Close()
			return nil, fmt.Errorf("opening worker %d: %w", i, err)
		}
		d.workers, ours.Workers = append(d.workers, w), append(ours.Workers, address)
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
	d.workerAddress, _ = json.Marshal(ours) // it always encodes
	return d, nil
}

// checkWay refuses a named way that none of the context's transports gives.
func (d *driver) checkWay(have []string) error {
	needed := map[Way][]string{SHM: sharedLanes, TCP: {"tcp/"}, RMA: slices.Concat(sharedLanes, rdmaLanes)}[d.config.Way]
	if needed == nil || anyHasPrefix(have, needed) {
		return nil
	}
	return fmt.Errorf("transport %v cannot be had: UCX has only %s (UCX_TLS is %q, the devices are %q)",
		d.config.Way, strings.Join(have, ", "), os.Getenv("UCX_TLS"), d.config.devices())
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
func (d *driver) Poll() bool            { return d.unready == nil && d.workers[0].poll() }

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
	d.releaseContext()
}

func (d *driver) releaseContext() {
	if d.holders.Add(-1) == 0 {
		closeContext(d.context)
	}
}
