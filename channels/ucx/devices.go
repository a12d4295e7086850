package ucx

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/internal/sysfs"
)

const loopback = "lo"

// netDevice is a network interface or an RDMA port.
type netDevice struct {
	name      string
	rdma      bool
	gbps      float64        // or 0, if its speed is not known
	unusable  string         // why, or empty
	addresses []net.IP       // at which other hosts may reach it; for an RDMA port, those of its interfaces
	subnets   []netip.Prefix // the same, each with the length of its subnet
}

// localInterfaces lists the interfaces of this network namespace, which sysfs may not show.
func localInterfaces() ([]netDevice, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("listing the network interfaces: %w", err)
	}
	var devices []netDevice
	for _, i := range interfaces {
		device := netDevice{name: i.Name}
		addresses, _ := i.Addrs() // one that has just gone has none
		for _, address := range addresses {
			// An IPv6 link-local address is of no use without the caller's name for the link.
			if network, ok := address.(*net.IPNet); ok && i.Name != loopback &&
				(network.IP.IsGlobalUnicast() || network.IP.To4().IsLinkLocalUnicast()) {
				device.addresses = append(device.addresses, network.IP)
				if subnet, err := netip.ParsePrefix(network.String()); err == nil {
					device.subnets = append(device.subnets, subnet)
				}
			}
		}
		switch {
		case i.Flags&net.FlagUp == 0:
			device.unusable, device.addresses, device.subnets = "down", nil, nil
		case len(device.addresses) == 0 && i.Name != loopback:
			device.unusable = "no address"
		}
		devices = append(devices, device)
	}
	return devices, nil
}

// withRDMAPorts adds the host's RDMA ports to its interfaces, and gives each its speed.
func withRDMAPorts(interfaces []netDevice, tree sysfs.Tree) []netDevice {
	devices := slices.Clone(interfaces)
	for i, d := range devices {
		devices[i].gbps = tree.InterfaceGbps(d.name)
	}
	for _, port := range tree.RDMAPorts() {
		device, own := netDevice{name: port.Name, rdma: true, gbps: port.Gbps}, tree.InterfacesOf(port.Name)
		if !port.Up {
			device.unusable = "down"
		}
		for _, i := range interfaces {
			if slices.Contains(own, i.name) {
				device.addresses, device.subnets = append(device.addresses, i.addresses...), append(device.subnets, i.subnets...)
			}
		}
		devices = append(devices, device)
	}
	return devices
}

// isNamed also takes an RDMA device's name for all its ports, as later versions of UCX do.
func (d netDevice) isNamed(name string) bool {
	return d.name == name || d.rdma && strings.HasPrefix(d.name, name+":")
}

// network is the devices that a rank may use.
type network struct {
	devices    []netDevice
	everywhere bool // the control port is open on every interface
	addresses  []net.IP
}

// chooseNetwork picks the transport's devices from those that the host has. A name in Devices that the host lacks is
// an error. One in UCX_NET_DEVICES is not, while another can be used, since a cluster sets that for unlike hosts.
func (t Transport) chooseNetwork(have []netDevice, log *slog.Logger) (network, error) {
	list, source := t.devices(), "Devices"
	if t.Devices == "" {
		source = "UCX_NET_DEVICES"
	}
	refuse := func(why string) error {
		return fmt.Errorf("%s is %q but %s: this host has %s", source, list, why, describeDevices(have))
	}
	rest, excluding := strings.CutPrefix(list, "^")
	names := strings.FieldsFunc(rest, func(r rune) bool { return r == ',' })
	n := network{everywhere: slices.Contains(names, "all")}
	for _, name := range names {
		if t.Devices != "" && name != "all" && !slices.ContainsFunc(have, func(d netDevice) bool { return d.isNamed(name) }) {
			return n, refuse(fmt.Sprintf("there is no network device %q", name))
		}
	}
	for _, d := range have {
		if d.unusable == "" && (n.everywhere || slices.ContainsFunc(names, d.isNamed)) != excluding {
			n.devices = append(n.devices, d)
		}
	}
	if len(n.devices) == 0 {
		return n, refuse("no such network device can be used")
	}

	listening := n.devices
	if !n.everywhere && !slices.ContainsFunc(n.devices, func(d netDevice) bool { return !d.rdma || len(d.addresses) > 0 }) {
		log.Warn("the RDMA ports have no IP address, so the control port is open on every interface: name one beside them to confine it", "devices", list)
		n.everywhere, listening = true, have
	}
	for _, d := range listening {
		for _, ip := range d.addresses {
			if !slices.ContainsFunc(n.addresses, ip.Equal) && (!n.everywhere || ip.IsGlobalUnicast()) {
				n.addresses = append(n.addresses, ip)
			}
		}
	}
	return n, nil
}

func describeDevices(devices []netDevice) string {
	var names []string
	for _, d := range devices {
		if d.unusable != "" {
			d.name += " (" + d.unusable + ")"
		}
		names = append(names, d.name)
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

// count returns the number of interfaces and of RDMA ports.
func (n network) count() (interfaces, ports int) {
	for _, d := range n.devices {
		if d.rdma {
			ports++
		}
	}
	return len(n.devices) - ports, ports
}
