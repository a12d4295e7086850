// The self-test of an inbox in device memory: one block reads what a peer has put, as the receive halves read
// rows, and writes 1 to y unless x has the same EPM_PROBE_BYTES as addend.
#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) check_probe(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  const uint4 got = load16<true>(a.x, 16 * threadIdx.x, EPM_PROBE_BYTES);
  const uint4 want = load16<true>(a.addend, 16 * threadIdx.x, EPM_PROBE_BYTES);
  const bool wrong =
      __syncthreads_or(got.x != want.x || got.y != want.y || got.z != want.z || got.w != want.w);
  if (threadIdx.x == 0) *at<uint32_t>(a.y) = wrong;
}
