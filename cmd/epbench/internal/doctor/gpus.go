package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
)

// onSameGPU returns the other ranks that have f's GPU.
func (e *evidence) onSameGPU(f *Facts) []*Facts {
	return e.neighbours(f, func(other *Facts) bool { return other != f && f.GPU.UUID != "" && other.GPU.UUID == f.GPU.UUID })
}

func checkGPUs(e *evidence, f *Facts) (found findings) {
	const mendDriver = "check CUDA_VISIBLE_DEVICES, and that nvidia-smi works and libcuda.so.1 is found here; in a container, pass --gpus all"
	switch {
	case f.GPU.Error != "" && f.Plan.onGPU():
		return failure(mendDriver, "%s", f.GPU.Error)
	case f.GPU.Error != "" && f.GPU.Cards > 0:
		return warning(mendDriver, "the host has GPUs, but the kernels run on the CPU: %s", f.GPU.Error)
	case f.GPU.Error != "":
		return unchecked("%s", f.GPU.Error)
	case !f.Plan.onGPU():
		return unchecked("the device is cpu")
	case f.GPU.UUID == "":
		return unchecked("the ranks did not connect, so their GPUs cannot be compared")
	}
	if len(e.onSameGPU(f)) > 0 {
		found = found.add(Warning, "start at most one rank for each GPU, and see that the launcher gives each its local rank",
			"ranks share a GPU and take turns on it, so a step takes milliseconds")
	}
	hidden := e.neighbours(f, func(other *Facts) bool {
		return other.GPU.UUID != "" && !slices.Contains(f.GPU.Visible, other.GPU.UUID)
	})
	if len(hidden) > 0 {
		found = found.add(Warning, "show each rank all of the job's GPUs on its host: --gpus-per-node and not --gpus-per-task, "+
			"one container for a host's ranks, and one CUDA_VISIBLE_DEVICES for them all",
			"the GPU of another rank on the host is hidden, so its rows may pass through host memory instead of NVLink")
	}
	return found.orPassed("each rank has a GPU of its own, and sees those of the others on its host")
}

func checkRDMA(_ *evidence, f *Facts) (found findings) {
	if len(f.Ports) == 0 {
		return unchecked("/sys/class/infiniband has no RDMA NIC")
	}
	var active, down []string
	for _, p := range f.Ports {
		if p.Active {
			active = append(active, p.Name)
		} else {
			down = append(down, p.Name)
		}
	}
	if len(down) > 0 {
		found = found.add(Warning, "unless they are meant to be unused, check the cable, the switch and the subnet manager; ibstat shows the state",
			"these ports are not active: %s", strings.Join(down, ", "))
	}
	switch {
	case len(active) == 0:
	case f.UCXError != "":
		found = found.add(Unchecked, "", "UCX did not start, so whether it can use the NICs is not known")
	case !f.hasRDMALane():
		found = found.add(Warning, "give the process /dev/infiniband, install rdma-core and a UCX with verbs, and see that UCX_TLS and "+
			"UCX_NET_DEVICES allow rc; ucx_info -d shows what it finds",
			"UCX has no RDMA transport although ports are active, so rows to other hosts take TCP")
	}
	return found.orPassed("UCX has an RDMA transport, and every port is active: %s", strings.Join(active, ", "))
}

func checkGPUDirect(_ *evidence, f *Facts) (found findings) {
	const staged = ", so rows to other hosts pass through host memory"
	switch {
	case f.Plan.Device != harness.CUDA:
		return unchecked("the device is %s", f.Plan.Device)
	case !f.hasActivePort():
		return unchecked("there is no active RDMA port")
	case f.UCXError != "":
		return unchecked("UCX did not start")
	}
	var major, minor int
	_, _ = fmt.Sscanf(f.UCX.Version, "%d.%d", &major, &minor) // one that cannot be read counts as old
	if !f.UCX.CUDA {
		found = found.add(Warning, "use a UCX that was built with CUDA, such as conda-forge's, and keep cuda_copy in UCX_TLS",
			"UCX has no CUDA support"+staged)
	}
	if major <= 1 && minor < 19 {
		found = found.add(Warning, "use UCX 1.19 or later", "UCX %s is too old to send from GPU memory"+staged, f.UCX.Version)
	}
	switch {
	case f.GPU.PeerMemory:
		return found.orPassed("UCX has CUDA support, and the peermem module is loaded")
	case f.GPU.DMABuf == nil:
		return found.add(Unchecked, "", "no peermem module is loaded, and /proc does not show whether the driver has dma-buf")
	case *f.GPU.DMABuf:
		return found.orPassed("UCX has CUDA support, and the kernel and the driver are of a kind that has dma-buf")
	}
	return found.add(Warning, "modprobe nvidia_peermem, or use NVIDIA's open kernel module on Linux 5.12 or later",
		"there is neither a peermem module nor dma-buf"+staged)
}

const moduleLoading = "CUDA_MODULE_LOADING"

// lazyByDefault is the first version of the driver that loads lazily unless it is told otherwise.
const lazyByDefault = 12020

func checkModuleLoading(_ *evidence, f *Facts) findings {
	mode := f.Variables[moduleLoading]
	switch {
	case f.Plan.Device != harness.CUDA:
		return unchecked("the device is %s", f.Plan.Device)
	case f.GPU.Error != "":
		return unchecked("CUDA did not start")
	case mode == "EAGER" || mode != "LAZY" && f.GPU.CUDA < lazyByDefault:
		return passed("modules are loaded eagerly")
	}
	return warning("export "+moduleLoading+"=EAGER, or launch each of your kernels once before the first step",
		"modules are loaded lazily, so the first launch of another library's kernel can block behind one that waits for a peer")
}
