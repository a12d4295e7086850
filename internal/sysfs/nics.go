package sysfs

import (
	"io/fs"
	"slices"
	"strconv"
	"strings"
)

// NIC is a network port.
type NIC struct {
	Name string // as UCX's NET_DEVICES names it: mlx5_0:1 or eth0
	RDMA bool
	Up   bool
	Gbps float64 // of an RDMA port, or 0
	Place
}

// PCI returns the address of the device, or nothing if it is not on that bus.
func (p Place) PCI() string {
	if len(p.route) == 0 {
		return ""
	}
	return p.route[len(p.route)-1]
}

// RDMAPorts lists the RDMA ports, whether up or down.
func (s Tree) RDMAPorts() []NIC {
	var ports []NIC
	for _, name := range s.list("class/infiniband") {
		dir := s.resolve("class/infiniband/" + name)
		for _, port := range s.list(dir + "/ports") {
			rate, _, _ := strings.Cut(s.text(dir, "ports", port, "rate"), " ")
			gbps, _ := strconv.ParseFloat(rate, 64)
			up := strings.HasSuffix(s.text(dir, "ports", port, "state"), ": ACTIVE")
			ports = append(ports, NIC{Name: name + ":" + port, RDMA: true, Up: up, Gbps: gbps, Place: s.placeOf(dir)})
		}
	}
	return ports
}

// NICs lists the RDMA ports that are up, then the interfaces that are up and are hardware. One that
// belongs to a bond or a bridge has no address of its own, and is left out.
func (s Tree) NICs() []NIC {
	nics := slices.DeleteFunc(s.RDMAPorts(), func(port NIC) bool { return !port.Up })
	for _, name := range s.list("class/net") {
		dir := s.resolve("class/net/" + name)
		_, notHardware := fs.Lstat(s.FS, dir+"/device")
		_, noMaster := fs.Lstat(s.FS, dir+"/master")
		state := s.text(dir, "operstate") // some virtio drivers leave it unknown
		if notHardware == nil && noMaster != nil && (state == "up" || state == "unknown") {
			nics = append(nics, NIC{Name: name, Up: true, Place: s.placeOf(dir)})
		}
	}
	return nics
}

// InterfacesOf returns the network interfaces of an RDMA port such as mlx5_0:1. For RoCE they are those that its
// GIDs belong to, which takes in bonds and VLANs, and for InfiniBand those of IPoIB.
func (s Tree) InterfacesOf(port string) []string {
	name, number, _ := strings.Cut(port, ":")
	dir := s.resolve("class/infiniband/" + name)
	var names []string
	gids := dir + "/ports/" + number + "/gid_attrs/ndevs"
	for _, gid := range s.list(gids) {
		if name := s.text(gids, gid); name != "" {
			names = append(names, name)
		}
	}
	device := s.resolve(dir+"/device") + "/net"
	for _, name := range s.list(device) {
		if index, err := strconv.Atoi(s.text(device, name, "dev_port")); err == nil && strconv.Itoa(index+1) == number {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
