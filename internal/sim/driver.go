//go:build cudasim

package sim

// #cgo LDFLAGS: -rdynamic
import "C"

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"sync"

	contract "github.com/epmesh/epmesh/internal/device"
	"github.com/epmesh/epmesh/kernels/cuda/launcher"
)

// Driver returns the launcher bound to the simulator.
func Driver() (*launcher.Driver, error) {
	if _, err := readSettings(); err != nil {
		return nil, err
	}
	return launcher.LoadLinked(contract.Key{})
}

// Install makes the simulator this process's CUDA driver.
func Install() error {
	driver, err := Driver()
	if err == nil {
		launcher.Substitute(driver)
	}
	return err
}

// Fault returns what broke a device's context, or nil. A kernel's fault wraps a *ptx.Fault.
func Fault(ordinal int) error {
	mu.Lock()
	defer mu.Unlock()
	if ordinal < 0 || ordinal >= len(devices) {
		return nil
	}
	return devices[ordinal].primary.fault
}

// Completed returns how many operations a stream has finished, or 0 if there is no such stream.
func Completed(streamHandle uintptr) uint64 {
	mu.Lock()
	defer mu.Unlock()
	if s := lookup[stream](streamHandle); s != nil {
		return s.completed
	}
	return 0
}

type settings struct{ devices, island, multiprocessors, arch, seed, fabric int }

const maxDevices = 64

var readSettings = sync.OnceValues(func() (settings, error) { return parseSettings(os.Getenv) })

func parseSettings(getenv func(string) string) (settings, error) {
	s := settings{devices: 8, island: maxDevices, multiprocessors: 4, arch: 90, seed: 1}
	for _, v := range []struct {
		name        string
		value       *int
		least, most int
	}{
		{"EPMESH_SIM_DEVICES", &s.devices, 0, maxDevices},
		{"EPMESH_SIM_ISLAND", &s.island, 1, maxDevices},
		{"EPMESH_SIM_MULTIPROCESSORS", &s.multiprocessors, 1, 256},
		{"EPMESH_SIM_ARCH", &s.arch, 80, 90},
		{"EPMESH_SIM_SEED", &s.seed, 0, math.MaxInt},
		{"EPMESH_SIM_FABRIC", &s.fabric, 0, math.MaxUint8},
	} {
		text := getenv(v.name)
		if text == "" {
			continue
		}
		n, err := strconv.Atoi(text)
		if err != nil || n < v.least || n > v.most {
			return s, fmt.Errorf("cudasim: %s is %q but must be a number in %d..%d", v.name, text, v.least, v.most)
		}
		*v.value = n
	}
	return s, nil
}

// A driver's entry points have no receiver, so its state is the process's. mu guards all of it but the
// address space, and is released while a call waits.
var (
	mu         sync.Mutex
	config     settings
	devices    []*device // empty until cuInit
	handles              = map[uintptr]any{}
	lastHandle uintptr   = 0x1000
)

// newHandle never repeats itself, so a stale handle is always refused.
func newHandle(object any) uintptr {
	lastHandle += 16
	handles[lastHandle] = object
	return lastHandle
}

func lookup[T any](handle uintptr) *T {
	object, _ := handles[handle].(*T)
	return object
}

// initialised runs the body of an entry point that needs only cuInit.
func initialised(body func() result) result {
	mu.Lock()
	defer mu.Unlock()
	if len(devices) == 0 {
		return errNotInitialized
	}
	return body()
}

//export cuInit
func cuInit(flags uint32) result {
	s, err := readSettings()
	switch {
	case err != nil || flags != 0:
		return errInvalidValue
	case s.devices == 0:
		return errNoDevice
	}
	mu.Lock()
	defer mu.Unlock()
	if len(devices) == 0 {
		config = s
		for ordinal := range s.devices {
			devices = append(devices, newDevice(ordinal))
		}
	}
	return success
}

//export cuDriverGetVersion
func cuDriverGetVersion(version *int32) result {
	*version = 12090
	return success
}
