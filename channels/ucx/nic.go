package ucx

// #include "binding.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/epmesh/epmesh/internal/sysfs"
)

// nicSettings apply to a context that has an RDMA port, unless the environment has them.
var nicSettings = map[string]string{
	// Native puts. With rendezvous, which we never use, UCX emulates them on most NICs in our error mode.
	"RNDV_THRESH":    "inf",
	"TCP_PUT_ENABLE": "n",
	"ZCOPY_THRESH":   "auto", // below a fixed threshold, puts from a GPU may be emulated
	// One lane for each endpoint.
	"IB_NUM_PATHS":      "1",
	"MAX_RMA_RAILS":     "1",
	"MAX_RNDV_RAILS":    "1",
	"MM_ERROR_HANDLING": "n",
	// UCX 1.13 aborts on closing an endpoint whose wire-up still waits on a keepalive lane. Control connections tell of a dead peer.
	"KEEPALIVE_INTERVAL": "inf",
}

// nic is an RDMA port of a context.
type nic struct {
	name   string
	domain int // the index of its memory domain
}

var domainPattern = regexp.MustCompile(`(?m)resource .* md (\d+) .* (\w+/(\S+))$`)

// readNICs finds the RDMA ports in UCX's description of a context.
func readNICs(description string) (nics []nic, err error) {
	resources := domainPattern.FindAllStringSubmatch(description, -1)
	if len(resources) == 0 {
		return nil, fmt.Errorf("its transports cannot be read from what UCX %s prints: use an earlier UCX", version())
	}
	for _, resource := range resources {
		domain, _ := strconv.Atoi(resource[1]) // the pattern has only digits there
		if found := (nic{resource[3], domain}); hasPrefix(resource[2], rdmaLanes) && !slices.Contains(nics, found) {
			nics = append(nics, found)
		}
	}
	return nics, nil
}

// start opens the rail's context. Which settings it needs is known only once UCX has listed its devices.
func (r *rail) start(t Transport, log *slog.Logger) error {
	config := t.ucxConfig()
	if err := r.openContext(config); err != nil || len(r.nics) == 0 {
		return err
	}
	for key, value := range nicSettings {
		if os.Getenv("UCX_"+key) != "" {
			continue
		}
		config[key] = value
		if bare, ok := strings.CutPrefix(key, "TCP_"); ok { // as UCX 1.13 spells it
			config[bare] = value
		}
	}
	if len(r.nics) > 1 && t.devices() == "all" {
		devices := []string{fastest(r.nics, sysfs.Local().RDMAPorts())}
		log.Info("using the first of the fastest RDMA ports", "nic", devices[0])
		for _, resource := range resources(r.context) {
			if device, ok := strings.CutPrefix(resource, "tcp/"); ok {
				devices = append(devices, device)
			}
		}
		config["NET_DEVICES"] = strings.Join(devices, ",")
	}
	closeContext(r.context)
	return r.openContext(config)
}

func (r *rail) openContext(config map[string]string) (err error) {
	if r.context, err = openContext(config); err != nil {
		return err
	}
	if r.nics, err = readNICs(takeText(C.epm_print_context(r.context))); err != nil {
		closeContext(r.context)
	}
	return err
}

// fastest picks the one port that a rank uses when none is named. UCX would put on one too, but give an
// endpoint a lane on each, and lock every window on each.
func fastest(nics []nic, ports []sysfs.NIC) string {
	gbps := map[string]float64{}
	for _, port := range ports {
		gbps[port.Name] = port.Gbps
	}
	best := nics[0].name
	for _, n := range nics {
		if gbps[n.name] > gbps[best] {
			best = n.name
		}
	}
	return best
}

// checkRegistered returns an error unless each NIC has registered the memory of a packed key. UCX maps memory
// even when none could. A key starts with a bit for each memory domain that it is good for.
func checkRegistered(key []byte, nics []nic) error {
	for _, n := range nics {
		if len(key) < 8 || binary.LittleEndian.Uint64(key)>>n.domain&1 == 0 {
			return fmt.Errorf("the NIC %s has not registered it", n.name)
		}
	}
	return nil
}

func (d *driver) Advice() string {
	if len(d.nics) == 0 {
		return fmt.Sprintf("unless it has stopped, UCX's own TCP ports cannot be reached on devices %q: check Devices and the firewall", d.config.devices())
	}
	return fmt.Sprintf("unless it has stopped, the RDMA path from %s drops packets: check UCX_IB_GID_INDEX, the VLAN and the MTU "+
		"at both ends, name another port in Devices, or use transport tcp", d.nicNames())
}

// nicNames names the RDMA ports that the rails use first.
func (d *driver) nicNames() string {
	var names []string
	for _, r := range d.rails {
		if len(r.nics) > 0 {
			names = append(names, r.nics[0].name)
		}
	}
	return strings.Join(names, " or ")
}
