package ucx

import (
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/internal/sysfs"
)

// nearestDevices returns the transport's Devices, or where those are left open, the RDMA port nearest its GPU and
// every interface that UCX has TCP on. A peer without an RDMA path then stays within reach.
//
// Only the ports count that UCX can open, as offered tells: sysfs also shows a container those that it was not given.
func (t Transport) nearestDevices(tree sysfs.Tree, offered func() []string, log *slog.Logger) string {
	if t.GPU == "" || t.Devices != "" || os.Getenv("UCX_NET_DEVICES") != "" || t.Way != Auto && t.Way != RMA {
		return t.Devices
	}
	ports := slices.DeleteFunc(tree.RDMAPorts(), func(port sysfs.NIC) bool { return !port.Up })
	if len(ports) < 2 {
		return ""
	}
	gpus := tree.GPUs()
	ours := slices.Index(gpus, t.GPU)
	if ours < 0 {
		log.Info("sysfs does not show the GPU, so UCX chooses the NIC", "gpu", t.GPU)
		return ""
	}
	var usable, interfaces []string
	for _, resource := range offered() {
		switch transport, device, _ := strings.Cut(resource, "/"); {
		case transport == "tcp":
			interfaces = append(interfaces, device)
		case hasPrefix(resource, rdmaLanes):
			usable = append(usable, device)
		}
	}
	ports = slices.DeleteFunc(ports, func(port sysfs.NIC) bool { return !slices.Contains(usable, port.Name) })
	nearest := tree.Nearest(gpus, ports)[ours]
	if nearest == "" {
		log.Warn("this host has RDMA ports but UCX can open none: check /dev/infiniband and UCX_TLS")
		return ""
	}
	log.Info("using the NIC nearest the GPU", "nic", nearest, "gpu", t.GPU)
	return strings.Join(append([]string{nearest}, interfaces...), ",")
}

// offered lists what UCX finds with the transport's settings, as name/device. It opens no connection.
func (t Transport) offered() []string {
	context, err := openContext(t.ucxConfig())
	if err != nil {
		return nil // opening the driver will say why
	}
	defer closeContext(context)
	return resources(context)
}
