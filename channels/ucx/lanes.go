package ucx

// #include "binding.h"
import "C"

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// gpuTransports are of no use: ranks share device windows themselves, and only a NIC writes to GPU memory for
// a peer. The transport that UCX needs in order to know GPU memory, cuda_copy, is never excluded.
const gpuTransports = "cuda_ipc,gdr_copy"

// suggestForLanes gives the settings that decide which lanes UCX's endpoints get. See also nicSettings.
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

var (
	sharedLanes = []string{"sysv/", "posix/"}
	rdmaLanes   = []string{"rc_", "dc_", "srd/"}
	// These wake a sleeping worker when something arrives, or have nothing arrive. EFA's srd does not.
	wakingLanes = slices.Concat(sharedLanes, []string{"rc_", "dc_", "ud_", "tcp/", "self/", "cma/", "knem/", "xpmem/", "cuda_", "gdr_copy/"})
)

func hasPrefix(name string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func anyHasPrefix(names, prefixes []string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return hasPrefix(name, prefixes) })
}

// allWake reports whether a worker with these transports may sleep until it has an event.
func allWake(transports []string) bool {
	return !slices.ContainsFunc(transports, func(name string) bool { return !hasPrefix(name, wakingLanes) })
}

// endpointFacts is what UCX tells of an endpoint.
type endpointFacts struct {
	lanes       []string // from ucp_ep_query, as transport/device; none before UCX 1.14
	description string   // from ucp_ep_print_info, which alone tells what each lane is for
	bulkLanes   bool     // from UCX 1.16 on, native puts need a lane for bulk RMA
}

func (ch *channel) facts() endpointFacts {
	ch.worker.mu.Lock()
	defer ch.worker.mu.Unlock()
	defer ourCalls()()
	facts := endpointFacts{description: takeText(C.epm_print_channel(ch.c)), bulkLanes: versionAtLeast(1, 16)}
	var lanes [C.EPM_MAX_LANES]C.epm_lane
	for _, lane := range lanes[:C.epm_query_lanes(ch.c, &lanes[0])] {
		facts.lanes = append(facts.lanes, C.GoString(lane.transport)+"/"+C.GoString(lane.device))
	}
	return facts
}

// path is how a link's bytes travel when they are not read in place.
type path struct {
	rma    bool // on RDMA lanes, or for the way RMA on shared-memory ones
	nic    bool // on RDMA lanes
	puts   bool // and not active messages
	native bool // the puts need nothing of the peer's CPU
	how    string
}

var lanePattern = regexp.MustCompile(`lane\[(\d+)\]: +\d+:(\S+)\.\d+ md\[(.*)`)

// choosePath decides how to send on an endpoint. On a NIC it puts only where there is a single lane, because
// a read shows that puts have landed only if it follows them on theirs. docs/rdma.md has the argument.
func (f endpointFacts) choosePath(sharedWillDo bool) (path, error) {
	var described, putting []string
	for _, lane := range lanePattern.FindAllStringSubmatch(f.description, -1) {
		described = append(described, lane[2])
		if f.bulkLanes && strings.Contains(lane[3], " rma_bw#") || !f.bulkLanes && strings.Contains(f.description, " put["+lane[1]+"]:") {
			putting = append(putting, lane[2])
		}
	}
	lanes := f.lanes
	if len(lanes) == 0 {
		lanes = described
	}
	p := path{nic: anyHasPrefix(lanes, rdmaLanes)}
	p.rma = p.nic || sharedWillDo && anyHasPrefix(lanes, sharedLanes)
	if len(lanes) == 0 || p.rma && !slices.Equal(lanes, described) {
		return path{}, fmt.Errorf("the lanes of an endpoint cannot be read from what UCX %s prints: use an earlier UCX, or transport tcp", version())
	}

	tcp := []string{"tcp/"}
	oneSided := slices.DeleteFunc(slices.Clone(lanes), func(lane string) bool { return hasPrefix(lane, []string{"tcp/", "ud_"}) })
	const instead = "it is sent active messages, since "
	switch {
	case !p.rma:
	case anyHasPrefix(putting, tcp), len(putting) == 0 && !p.nic && anyHasPrefix(lanes, tcp):
		p.how = instead + "UCX would put over TCP: take tcp out of UCX_TLS"
	case p.nic && len(oneSided) > 1:
		p.how = fmt.Sprintf(instead+"puts cannot be ordered on several lanes (%s): name RDMA ports of one speed in Devices", strings.Join(oneSided, ", "))
	case p.nic && len(putting) == 0:
		p.how = fmt.Sprintf(instead+"puts would be emulated on %s: use UCX 1.19.1 or later, and leave UCX_RNDV_THRESH unset", oneSided[0])
	case len(putting) == 0: // on shared memory a lane for short puts will do, and those are not described
		p.puts, p.how = true, "puts may be emulated on "+oneSided[0]
	default:
		p.puts, p.native, p.how = true, true, "puts are native on "+putting[0]
	}
	return p, nil
}
