// One suite runs on every device and transport that the build and the machine have: the CPU always, UCX with
// cgo, and a GPU if there is one, or the simulator with -tags cudasim. Subtests are named for their backend,
// so -run '/device/tcp' picks one.
package ep_test

import (
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"testing"
)

var scale = flag.Int("scale", 1, "multiplies the number of random cases")

// raced says that the race detector is on, which makes everything many times slower.
var raced = func() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}()

func short() bool { return testing.Short() || raced }

func TestMain(m *testing.M) {
	// -rapid.seed overrides the seed, and 0 picks one at random.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true", "rapid.shrinktime": "5s"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	status := m.Run()
	if err := leakedGoroutines(); err != nil {
		fmt.Println("FAIL:", err)
		status = 1
	}
	os.Exit(status)
}
