// Package sysfstest builds sysfs trees for tests.
package sysfstest

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"testing/fstest"
)

// The states of an RDMA port.
const (
	Active = "4: ACTIVE"
	Down   = "1: DOWN"
)

// Tree is a host whose NUMA nodes have 8 CPUs each.
type Tree struct{ fstest.MapFS }

// New returns a tree without devices.
func New() Tree { return Tree{fstest.MapFS{}} }

// BehindSwitch is the directory of a device on a port of PCIe switch i. Its bus is 0x10*(i+1) + port.
func BehindSwitch(i, port int) string {
	return fmt.Sprintf("devices/pci0000:%[1]x0/0000:%[1]x0:01.0/0000:%[1]x1:00.0/0000:%[1]x2:0%[2]d.0/0000:%[1]x%[2]d:00.0", i+1, port)
}

// Write adds a file of one line.
func (t Tree) Write(name, text string) { t.MapFS[name] = &fstest.MapFile{Data: []byte(text + "\n")} }

// Link adds a symbolic link to a path from the root.
func (t Tree) Link(name, target string) {
	t.MapFS[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(strings.Repeat("../", strings.Count(name, "/")) + target)}
}

func (t Tree) plug(dir string, node int) {
	t.Link("bus/pci/devices/"+path.Base(dir), dir)
	t.Write(dir+"/numa_node", fmt.Sprint(node))
	t.Write(dir+"/local_cpulist", fmt.Sprintf("%d-%d", 8*node, 8*node+7))
}

// AddGPU adds an NVIDIA GPU, and returns its PCI address.
func (t Tree) AddGPU(dir string, node int) string {
	t.plug(dir, node)
	t.Write(dir+"/vendor", "0x10de")
	t.Write(dir+"/class", "0x030200")
	return path.Base(dir)
}

// AddRDMA adds an RDMA device with one port, and returns the port's directory.
func (t Tree) AddRDMA(name, dir string, node int, state string) string {
	t.plug(dir, node)
	device := dir + "/infiniband/" + name
	t.Link("class/infiniband/"+name, device)
	t.Link(device+"/device", dir)
	t.Write(device+"/ports/1/state", state)
	return device + "/ports/1"
}

// AddInterface adds a network interface on a device's first port.
func (t Tree) AddInterface(name, dir string, node int, state string) {
	t.plug(dir, node)
	t.Link("class/net/"+name, dir+"/net/"+name)
	t.Link(dir+"/net/"+name+"/device", dir)
	t.Write(dir+"/net/"+name+"/operstate", state)
	t.Write(dir+"/net/"+name+"/dev_port", "0")
}
