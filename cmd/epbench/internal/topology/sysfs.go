package topology

import (
	"io/fs"
	"path"
	"regexp"
	"strconv"
	"strings"
)

// sysfs reads /sys, and takes whatever it cannot read for unknown.
type sysfs struct{ fs.FS }

func (s sysfs) text(elements ...string) string {
	data, _ := fs.ReadFile(s.FS, path.Join(elements...))
	return strings.TrimSpace(string(data))
}

func (s sysfs) list(dir string) []string {
	entries, _ := fs.ReadDir(s.FS, dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

// resolve follows name if it is a symbolic link.
func (s sysfs) resolve(name string) string {
	if target, err := fs.ReadLink(s.FS, name); err == nil {
		return path.Join(path.Dir(name), target)
	}
	return name
}

// place is where a device sits in the machine.
type place struct {
	route []string // the host bridge, then each PCI address down to the device's; may be empty
	numa  int
	cpus  []int
}

var pciElement = regexp.MustCompile(`^(pci[0-9a-f]+:[0-9a-f]{2}|[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)

// placeOf locates the device at name, or the PCI device above it.
func (s sysfs) placeOf(name string) place {
	where := place{numa: -1}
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
			where.numa = node
		}
		where.cpus = parseCPUs(s.text(device, "local_cpulist"))
	}
	return where
}

func (s sysfs) placeOfPCI(id string) place { return s.placeOf(path.Join("bus/pci/devices", id)) }

// isNVSwitch knows a switch as NVIDIA's only kind of "other bridge".
func (s sysfs) isNVSwitch(id string) bool {
	device := s.resolve(path.Join("bus/pci/devices", id))
	return s.text(device, "vendor") == "0x10de" && s.text(device, "class") == "0x068000"
}

// nics lists the active RDMA ports, then the interfaces that are up and are hardware. One that
// belongs to a bond or a bridge has no address of its own, and is left out.
func (s sysfs) nics() []NIC {
	nics := []NIC{}
	add := func(name string, rdma bool, where place) {
		nic := NIC{Name: name, RDMA: rdma, NUMA: where.numa, place: where}
		if len(where.route) > 0 {
			nic.PCI = where.route[len(where.route)-1]
		}
		nics = append(nics, nic)
	}
	for _, name := range s.list("class/infiniband") {
		dir := s.resolve("class/infiniband/" + name)
		for _, port := range s.list(dir + "/ports") {
			if strings.HasSuffix(s.text(dir, "ports", port, "state"), ": ACTIVE") {
				add(name+":"+port, true, s.placeOf(dir))
			}
		}
	}
	for _, name := range s.list("class/net") {
		dir := s.resolve("class/net/" + name)
		_, notHardware := fs.Lstat(s.FS, dir+"/device")
		_, noMaster := fs.Lstat(s.FS, dir+"/master")
		state := s.text(dir, "operstate") // some virtio drivers leave it unknown
		if notHardware == nil && noMaster != nil && (state == "up" || state == "unknown") {
			add(name, false, s.placeOf(dir))
		}
	}
	return nics
}

// parseCPUs reads a list such as 0-3,8, and returns nil for anything else.
func parseCPUs(list string) []int {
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
