// Package ptx interprets the PTX that nvcc leaves in a fatbin, so that the shipped kernels can be tested on a
// machine without a GPU. [Select] takes the text out of the fatbin, [Parse] decodes it and [Kernel.Run] runs it.
//
// It is stricter than a GPU:
//
//   - An unknown instruction, modifier or directive is a load error. So are local memory, calls, module
//     variables, dynamic shared memory, and approximate arithmetic, whose bits only the hardware knows.
//   - Registers and shared memory start as [Poison].
//   - Every access is checked for bounds and alignment, a shared one against the variable it falls in.
//   - Two threads that touch a shared address with no barrier between them are a fault, whatever the schedule,
//     unless both read, both are atomic, or both store the same value.
//   - Warps and blocks interleave by a seeded schedule, and few blocks are resident at once.
//   - A barrier that can never complete is a fault, and so is a block that runs past the step limit.
//
// Atomic and volatile accesses are atomic on the host's memory, so a kernel can exchange signals with other
// goroutines and processes. A kernel that polls with nanosleep or %globaltimer waits in real time and gives
// its core away. Memory is as strongly ordered as the host's: a missing fence goes unnoticed. Races in global
// memory show only as wrong results under some seeds. Grids and blocks have one dimension.
//
// To add an instruction that maps registers to a register, add a line to a table in integer.go, float.go or
// convert.go. Any other gets a decoder in the table in decode.go.
package ptx
