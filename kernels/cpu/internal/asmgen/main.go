// Asmgen writes the amd64 assembly of package kernels/cpu and its Go declarations.
//
// It is a module of its own so that avo is no dependency of epmesh. Run it with
//
//	go generate ./kernels/cpu
package main

import (
	"flag"
	"log"

	"github.com/mmcloughlin/avo/build"
)

var routines = map[string]func(isa){
	"quantize": quantize,
	"scatter":  scatter,
	"sum":      sum,
	"sumfp8":   sumFP8,
}

func main() {
	name := flag.String("routine", "", "quantize, scatter, sum or sumfp8")
	flag.Parse()
	emit, ok := routines[*name]
	if !ok {
		log.Fatalf("asmgen: unknown routine %q: use quantize, scatter, sum or sumfp8", *name)
	}
	emit(avx2)
	emit(avx512)
	build.Generate()
}
