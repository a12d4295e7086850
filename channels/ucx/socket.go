package ucx

// #include "binding.h"
import "C"

import (
	"log/slog"
	"sync"
)

var socketsWatched = sync.OnceValue(func() bool { return C.epm_watch_sockets() != 0 })

// watchSockets puts socket.c into effect, or warns that it cannot.
func watchSockets(log *slog.Logger) {
	if !socketsWatched() {
		log.Warn("this UCX's sockets cannot be watched, so closing a channel to a peer that is stopped or cut off may hang or crash: "+
			"link with UCX's shared libraries", "version", version())
	}
}
