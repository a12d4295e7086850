// Package sysfs reads from /sys where a host's GPUs and NICs sit, and pairs each GPU with its nearest NIC.
// What it cannot read, as is common in virtual machines and containers, it takes for unknown.
package sysfs

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strconv"
	"strings"
)

// Tree is rooted at /sys, and has its symbolic links.
type Tree struct{ fs.FS }

// Local returns this host's tree.
func Local() Tree { return Tree{os.DirFS("/sys")} }

func (s Tree) text(elements ...string) string {
	data, _ := fs.ReadFile(s.FS, path.Join(elements...))
	return strings.TrimSpace(string(data))
}

func (s Tree) list(dir string) []string {
	entries, _ := fs.ReadDir(s.FS, dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

// resolve follows name if it is a symbolic link.
func (s Tree) resolve(name string) string {
	if target, err := fs.ReadLink(s.FS, name); err == nil {
		return path.Join(path.Dir(name), target)
	}
	return name
}

// Place is where a device sits in the machine.
type Place struct {
	route []string // the host bridge, then each PCI address down to the device's; may be empty
	NUMA  int      // or -1
	CPUs  []int
}

var pciElement = regexp.MustCompile(`^(pci[0-9a-f]+:[0-9a-f]{2}|[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)

// placeOf locates the device at name, or the PCI device above it.
func (s Tree) placeOf(name string) Place {
	where := Place{NUMA: -1}
	elements := strings.Split(s.resolve(name), "/")
	device := ""
	for i, element := range elements {
		if pciElement.MatchString(element) {
			where.route = append(where.route, element)
			device = path.Join(elements[:i+1]...)
		}
	}
	if device != "" {
		if node, err := strconv.Atoi(s.text(device, "numa_node")); err == nil {
			where.NUMA = node
		}
		where.CPUs = ParseCPUs(s.text(device, "local_cpulist"))
	}
	return where
}

// PlaceOf locates the device with a PCI address.
func (s Tree) PlaceOf(id string) Place { return s.placeOf(path.Join("bus/pci/devices", id)) }

// IsNVSwitch knows a switch as NVIDIA's only kind of "other bridge".
func (s Tree) IsNVSwitch(id string) bool {
	device := s.resolve(path.Join("bus/pci/devices", id))
	return s.text(device, "vendor") == nvidia && s.text(device, "class") == "0x068000"
}

const nvidia = "0x10de"

// GPUs returns the PCI addresses of the host's NVIDIA GPUs in order, also of those that this process may not use.
func (s Tree) GPUs() []string {
	var gpus []string
	for _, id := range s.list("bus/pci/devices") {
		device := s.resolve(path.Join("bus/pci/devices", id))
		if s.text(device, "vendor") == nvidia && strings.HasPrefix(s.text(device, "class"), "0x03") { // a display controller
			gpus = append(gpus, id)
		}
	}
	return gpus
}

var pciAddress = regexp.MustCompile(`^(?:0*([0-9a-f]{4,}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)

// ParsePCI spells as sysfs does an address from CUDA, nvidia-smi or lspci.
func ParsePCI(address string) (string, error) {
	parts := pciAddress.FindStringSubmatch(strings.ToLower(address))
	if parts == nil {
		return "", fmt.Errorf("%q is not a PCI address, such as 0000:3b:00.0", address)
	}
	return cmp.Or(parts[1], "0000") + ":" + parts[2], nil
}

// ParseCPUs reads a list such as 0-3,8, and returns nil for anything else.
func ParseCPUs(list string) []int {
	var cpus []int
	for span := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(span, "-")
		if !isRange {
			to = from
		}
		first, errFirst := strconv.ParseUint(from, 10, 16)
		last, errLast := strconv.ParseUint(to, 10, 16)
		if errFirst != nil || errLast != nil {
			return nil
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, int(cpu))
		}
	}
	return cpus
}
