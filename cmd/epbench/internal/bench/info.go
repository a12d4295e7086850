package bench

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"

	"github.com/epmesh/epmesh/channels/ucx"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/topology"
	"github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cpu"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// InfoReport is what this program finds on this host.
type InfoReport struct {
	Header
	Version string `json:"version"`
	Go      string `json:"go"`
	UCX     struct {
		Version    string   `json:"version"`
		Transports []string `json:"transports"`
		CUDA       bool     `json:"cuda"`            // whether it can move GPU memory
		Error      string   `json:"error,omitempty"` // why it cannot be used
	} `json:"ucx"`
	CPU struct {
		Kernels string `json:"kernels"`
		Cores   int    `json:"cores"`
	} `json:"cpu"`
	CUDA struct {
		Version string `json:"version,omitempty"` // the newest that the driver supports
		Error   string `json:"error,omitempty"`   // why there is no device
	} `json:"cuda"`
	Simulator bool `json:"simulator"` // whether this build has it
	*topology.Topology
}

// Info looks at the host. What is missing there is part of the report, not an error.
func Info() InfoReport {
	r := InfoReport{Header: NewHeader("info"), Go: runtime.Version(), Simulator: slices.Contains(harness.Devices, harness.Simulator), Topology: harness.Topology()}
	if build, ok := debug.ReadBuildInfo(); ok {
		r.Version = build.Main.Version
	}
	found, err := ucx.Describe()
	r.UCX.Version, r.UCX.Transports, r.UCX.CUDA = found.Version, found.Transports, found.CUDA
	if err != nil {
		r.UCX.Error = err.Error()
	}
	r.CPU.Kernels, r.CPU.Cores = cpu.ISA(), runtime.NumCPU()
	if driver, err := launcher.Load(device.Key{}); err != nil {
		r.CUDA.Error = err.Error()
	} else {
		r.CUDA.Version = fmt.Sprintf("%d.%d", driver.Version()/1000, driver.Version()%1000/10)
	}
	return r
}
