// Command capi is libepmesh.so, which scripts/libepmesh builds. include/epmesh.h documents it.
//
// Each function of that header is a line of front.c, which calls the Go function of the same name. That one reads
// its arguments through an [args], makes the call in package ep or channels, and returns a status through [call].
//
// Streams, device addresses and callers' user pointers are integers here, since Go's runtime checks pointers.
package main

// #cgo CFLAGS: -I${SRCDIR}/include
import "C"

import _ "embed" // for headers

// The build cache does not look into other directories, except for what is embedded. The linker drops these.
var (
	//go:embed include/epmesh.h
	_ string
	//go:embed include/epmesh_sim.h
	_ string
)

func main() {}
