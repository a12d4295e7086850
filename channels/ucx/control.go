package ucx

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// host says how near another process is. Containers on one machine may share some of it and not the rest.
type host struct{ Boot, IPC, Net string }

func thisHost() host {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	name, _ := os.Hostname()
	h := host{Boot: strings.TrimSpace(string(boot))}
	if h.Boot == "" {
		h.Boot = name
	}
	h.IPC, _ = os.Readlink("/proc/self/ns/ipc")
	h.Net, _ = os.Readlink("/proc/self/ns/net")
	return h
}

func (h host) sharesMemory(other host) bool { return h.Boot == other.Boot && h.IPC == other.IPC }

// loopbackPrefix marks an address as good only for the processes that have the same loopback interface.
func (h host) loopbackPrefix() string { return h.Boot + "/" + h.Net + "@" }

// Listen opens the TCP port for control connections, on loopback and where the devices are.
func (d *driver) Listen() (net.Listener, []string, error) {
	n, first := d.local.network, "127.0.0.1:0"
	if n.everywhere {
		first = ":0"
	}
	listener, err := net.Listen("tcp", first)
	if err != nil {
		return nil, nil, fmt.Errorf("listening for control connections: %w", err)
	}
	port := strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
	listeners, addresses := []net.Listener{listener}, []string{d.host.loopbackPrefix() + net.JoinHostPort("127.0.0.1", port)}
	for _, ip := range n.addresses {
		if n.everywhere {
			addresses = append(addresses, net.JoinHostPort(ip.String(), port))
		} else if listener, err = net.Listen("tcp", net.JoinHostPort(ip.String(), "0")); err == nil {
			listeners, addresses = append(listeners, listener), append(addresses, listener.Addr().String())
		} else { // an IPv6 address may still be on trial
			d.local.log.Warn("cannot listen for control connections", "address", ip, "error", err)
		}
	}
	return merge(listeners), addresses, nil
}

// Reachable prefers loopback, and never leaves it if this rank is confined to it. Of the other addresses, those on
// its own subnets come first, since a call to a network that it is not on may go unanswered.
func (d *driver) Reachable(addresses []string) []string {
	var near, far []string
	for _, address := range addresses {
		if local, ok := strings.CutPrefix(address, d.host.loopbackPrefix()); ok {
			return []string{local}
		}
		switch n := d.local.network; {
		case strings.Contains(address, "@") || !n.everywhere && len(n.addresses) == 0:
		case n.hasNeighbour(address):
			near = append(near, address)
		default:
			far = append(far, address)
		}
	}
	return append(near, far...)
}

// hasNeighbour reports whether an address with a port is another host's on one of the devices' subnets.
func (n network) hasNeighbour(address string) bool {
	theirs, _ := netip.ParseAddrPort(address) // no subnet contains one that cannot be read
	return slices.ContainsFunc(n.devices, func(d netDevice) bool {
		return slices.ContainsFunc(d.subnets, func(ours netip.Prefix) bool { return ours.Contains(theirs.Addr()) && ours.Addr() != theirs.Addr() })
	})
}

func (d *driver) Dial(ctx context.Context, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}
