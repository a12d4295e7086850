package ucx

// #include "binding.h"
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/epmesh/epmesh/internal/limits"
)

func (t Transport) devices() string {
	devices := cmp.Or(t.Devices, os.Getenv("UCX_NET_DEVICES"))
	if t.Way == SHM {
		return cmp.Or(devices, loopback)
	}
	return cmp.Or(devices, "all")
}

// ucxConfig returns our changes to UCX's defaults.
func (t Transport) ucxConfig() map[string]string {
	config := map[string]string{"NET_DEVICES": t.devices()}
	suggest := func(key, value string) {
		if os.Getenv("UCX_"+key) != "" {
			return
		}
		config[key] = value
		if bare, ok := strings.CutPrefix(key, "TCP_"); ok { // UCX 1.13 wants a transport's keys bare
			config[bare] = value
		}
	}
	suggest("ALLOC_PRIO", "md:sysv,md:posix,mmap") // all lazy or shareable, and all zeroed
	suggest("TCP_TX_SEG_SIZE", segmentSize)
	suggest("TCP_RX_SEG_SIZE", segmentSize)
	suggest("TCP_MAX_IOV", fmt.Sprint(C.EPM_MAX_SPANS+2))
	suggest("ZCOPY_THRESH", "2K")
	if t.Way == TCP {
		config["TLS"] = "tcp"
	}
	t.suggestForLanes(suggest)
	config["TLS"] = cmp.Or(config["TLS"], os.Getenv("UCX_TLS"), "all")
	if limits.ReadSystemV().Ample() { // otherwise a window may fit only in /dev/shm
		config["TLS"] = preferSystemV(config["TLS"])
	}
	return config
}
