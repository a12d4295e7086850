package ucx

// #include "binding.h"
import "C"

import (
	"fmt"
	"log/slog"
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

// railDevices returns the Devices of each rail. The rails are the RDMA ports that Devices names, or if it names none
// that the way can use, its interfaces. Each also has the other devices.
//
// Only the devices count that UCX can open, as offered tells. An interface without a carrier is not among them.
func (t Transport) railDevices(n network, offered func() []string, log *slog.Logger) []string {
	names := strings.Split(t.Devices, ",")
	if t.Way == SHM || t.Devices == "" || strings.HasPrefix(t.Devices, "^") || slices.Contains(names, "all") {
		return []string{t.Devices}
	}
	var named []netDevice
	for i, name := range names {
		for _, d := range n.devices {
			if d.isNamed(name) && !slices.ContainsFunc(names[:i], d.isNamed) {
				named = append(named, d)
			}
		}
	}
	if len(named) < 2 {
		return []string{t.Devices}
	}
	var ports, interfaces, usable []string
	transports := offered()
	for _, d := range named {
		switch {
		case d.name == loopback:
		case !d.isAmong(transports):
			if d.rdma && t.Way != TCP || !d.rdma && t.Way != RMA {
				log.Warn("UCX cannot use a device that is named, so no channel does: check its link and UCX_TLS", "device", d.name)
			}
			continue
		case d.rdma:
			ports = append(ports, d.name)
		default:
			interfaces = append(interfaces, d.name)
		}
		usable = append(usable, d.name)
	}
	spread := ports
	if len(ports) == 0 {
		spread = interfaces
	}
	if len(spread) < 2 {
		return []string{t.Devices}
	}
	others := slices.DeleteFunc(usable, func(name string) bool { return slices.Contains(spread, name) })
	var rails []string
	for _, name := range spread {
		rails = append(rails, strings.Join(append([]string{name}, others...), ","))
	}
	return rails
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
