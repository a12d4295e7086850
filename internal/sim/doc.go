// Package sim is a stand-in for the CUDA driver, for machines without a GPU. It is built only under the tag
// cudasim. It exports the driver's entry points from the program itself, where the real launcher finds them,
// and runs kernels on package ptx. It shows what kernels compute and whether the driver is used legally. It
// says nothing of speed, weak memory ordering or the machine code that ptxas makes.
//
// Streams run concurrently with the host and each other. Device addresses are reservations that the host
// cannot read, and fresh memory is poisoned. A kernel's fault is sticky until the context's last reference is
// closed, and its text is part of every later error. Freeing or unregistering memory, and loading or unloading
// a module, wait for the work in the context, as they may on a GPU.
//
// It refuses three things that a GPU allows: streams that synchronise with the default stream, capturing a copy
// of pageable memory, and enqueuing a copy on another context's stream. It is kinder in one: every running
// kernel has all the multiprocessors to itself. A programmatic dependent launch never starts early, and is refused
// unless the kernel begins by waiting for the one ahead of it.
//
// What a stand-in NIC writes to device memory stays invisible until it is flushed, even to later kernels, unless the
// device orders such writes. See RemoteWrite, and Traits for the other ways in which machines differ.
//
// The environment is read once:
//
//	EPMESH_SIM_DEVICES          devices (default 8); their UUIDs are the same in every process
//	EPMESH_SIM_ISLAND           devices in each run of ordinals that are peers (default: all)
//	EPMESH_SIM_MULTIPROCESSORS  multiprocessors of each device (default 4)
//	EPMESH_SIM_ARCH             compute capability, which selects the PTX: 80 or 90 (default)
//	EPMESH_SIM_FABRIC           the NVLink domain in which fabric handles work (default 0: there are none)
//	EPMESH_SIM_SEED             seed of the warp schedules (default 1)
package sim
