// Shows the caller which ranks are active, at a point of its stream.
#include "signal.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) write_active(const __grid_constant__ epm_args a) {
  using namespace epm;
  wait_for_last_kernel();
  let_next_kernel_start();
  if (threadIdx.x < a.ranks)
    at<uint32_t>(a.y)[threadIdx.x] = load_fresh(&peer_of(a, threadIdx.x).session) != 0;
}
