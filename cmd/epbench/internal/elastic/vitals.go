package elastic

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
)

// Vitals is what a rank's process holds.
type Vitals struct {
	PrivateKiB  int // resident, after a garbage collection
	SharedKiB   int // resident
	Descriptors int
	Segments    int // System V segments that are attached
	Goroutines  int
}

func takeVitals() (Vitals, error) {
	debug.FreeOSMemory()
	status, noStatus := os.ReadFile("/proc/self/status")
	maps, noMaps := os.ReadFile("/proc/self/maps")
	descriptors, noDescriptors := os.ReadDir("/proc/self/fd")
	v := Vitals{Descriptors: len(descriptors), Segments: strings.Count(string(maps), "/SYSV"), Goroutines: runtime.NumGoroutine()}
	scan := func(field string, value *int) error {
		_, rest, _ := strings.Cut(string(status), field)
		if _, err := fmt.Sscan(rest, value); err != nil {
			return fmt.Errorf("reading %s in /proc/self/status: %w", field, err)
		}
		return nil
	}
	return v, errors.Join(noStatus, noMaps, noDescriptors, scan("RssAnon:", &v.PrivateKiB), scan("RssShmem:", &v.SharedKiB))
}
