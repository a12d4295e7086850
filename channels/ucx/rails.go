package ucx

// #include "binding.h"
import "C"

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
)

// rail is one of the devices that a rank's channels spread over. It has a UCP context of its own, since UCX does not
// let an endpoint choose among a context's devices. A rank that does not spread has one rail, with all its devices.
type rail struct {
	context C.ucp_context_h
	nics    []nic
	railFacts
}

// railDevices returns the Devices of each rail. Each has one of those that the channels spread over, and all the others.
//
// Only the devices count that UCX can open, as offered tells. An interface without a carrier is not among them.
func (t Transport) railDevices(n network, offered func() []string, log *slog.Logger) []string {
	named := t.namedDevices(n)
	if len(named) < 2 {
		return []string{t.Devices}
	}
	transports := offered()
	spread := t.spreadOver(named, transports, log)
	if len(spread) < 2 {
		return []string{t.Devices}
	}
	var others, rails []string
	for _, d := range named {
		if d.isAmong(transports) && !slices.Contains(spread, d.name) {
			others = append(others, d.name)
		}
	}
	for _, name := range spread {
		rails = append(rails, strings.Join(append([]string{name}, others...), ","))
	}
	return rails
}

// namedDevices returns those that Devices lists, once each and in its order, unless it leaves the choice to UCX.
func (t Transport) namedDevices(n network) (named []netDevice) {
	names := strings.Split(t.Devices, ",")
	if t.Way == SHM || strings.HasPrefix(t.Devices, "^") || slices.Contains(names, "all") {
		return nil
	}
	for i, name := range names {
		for _, d := range n.devices {
			if d.isNamed(name) && !slices.ContainsFunc(names[:i], d.isNamed) {
				named = append(named, d)
			}
		}
	}
	return named
}

// spreadOver returns the RDMA ports that the way can use, or if there are none, the interfaces. It returns nothing if
// their speeds differ: with equal shares the slowest would set the pace, and UCX prefers the fastest.
func (t Transport) spreadOver(named []netDevice, transports []string, log *slog.Logger) (spread []string) {
	speeds := map[float64]string{}
	take := func(rdma bool) {
		for _, d := range named {
			switch {
			case d.rdma != rdma || d.name == loopback:
			case !d.isAmong(transports):
				log.Warn("UCX cannot use a device that is named, so no channel does: check its link and UCX_TLS", "device", d.name)
			default:
				spread, speeds[d.gbps] = append(spread, d.name), d.name
			}
		}
	}
	if t.Way != TCP {
		take(true)
	}
	if t.Way != RMA && len(spread) == 0 { // RMA sends nothing on an interface, even if UCX_TLS has tcp
		take(false)
	}
	if delete(speeds, 0); len(speeds) > 1 {
		gbps := slices.Sorted(maps.Keys(speeds))
		log.Warn("the named devices differ in speed, so UCX chooses among them: name devices of one speed to spread the channels",
			"slowest", speeds[gbps[0]], "fastest", speeds[gbps[len(gbps)-1]])
		return nil
	}
	return spread
}

// isAmong reports whether one of a context's transports can send rows on the device.
func (d netDevice) isAmong(transports []string) bool {
	if !d.rdma {
		return slices.Contains(transports, "tcp/"+d.name)
	}
	return slices.ContainsFunc(transports, func(name string) bool { return hasPrefix(name, rdmaLanes) && strings.HasSuffix(name, "/"+d.name) })
}

// openRail adds a rail with the given Devices.
func (d *driver) openRail(devices string) error {
	r, config := new(rail), d.config
	config.Devices = devices
	if err := r.start(config, d.local.log); err != nil {
		return fmt.Errorf("transport %v cannot be had: %w", config.Way, err)
	}
	have := resources(r.context)
	r.railFacts = describeRail(d.local.network, have)
	d.rails, d.nics = append(d.rails, r), append(d.nics, r.nics...)
	d.sleepsUnbound = d.sleepsUnbound && allWake(have)
	return config.checkWay(have)
}
