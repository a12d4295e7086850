// Package launcher is a thin binding of the CUDA driver API. It opens the driver at run time, so building it
// needs no CUDA toolkit and a program that uses it starts on a machine without a GPU.
//
// It is not part of the API, and is outside internal/ only because the simulator and epbench use it too.
// Other modules cannot call [Load], which everything here starts from.
//
// A CUDA context belongs to an OS thread, and goroutines move between threads. Every method of [Context]
// therefore pushes its context, calls the driver and pops the context inside one cgo call: it may be called
// from any goroutine and leaves the thread's current context as it was.
//
// Device addresses and streams are uintptr values, so that those of other CUDA libraries can be passed in.
// Stream 0 is the legacy default stream.
package launcher
