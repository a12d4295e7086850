package cpu

import "os"

//go:generate go run -C internal/asmgen . -routine quantize -pkg cpu -out ../../quantize_amd64.s -stubs ../../quantize_stubs_amd64.go
//go:generate go run -C internal/asmgen . -routine scatter -pkg cpu -out ../../scatter_amd64.s -stubs ../../scatter_stubs_amd64.go
//go:generate go run -C internal/asmgen . -routine sum -pkg cpu -out ../../sum_amd64.s -stubs ../../sum_stubs_amd64.go
//go:generate go run -C internal/asmgen . -routine sumfp8 -pkg cpu -out ../../sumfp8_amd64.s -stubs ../../sumfp8_stubs_amd64.go

// An instructionSet is a family of row routines. A processor that runs one runs those before it.
type instructionSet int

const (
	isaGo instructionSet = iota
	isaAVX2
	isaAVX512
)

var isaNames = [...]string{isaGo: "go", isaAVX2: "avx2", isaAVX512: "avx512"}

var activeISA = capISA(bestISA(), os.Getenv("EPMESH_CPU"))

// ISA names the row routines in use: "avx512", "avx2" or "go". They give the same results.
// The choice is the best that the processor runs, unless the environment variable EPMESH_CPU names a lesser one.
func ISA() string { return isaNames[activeISA] }

func capISA(best instructionSet, name string) instructionSet {
	for set := range best {
		if isaNames[set] == name {
			return set
		}
	}
	return best
}
