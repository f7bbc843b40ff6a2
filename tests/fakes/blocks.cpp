/* Runs blocks.cu on the CPU. Its threads never meet, so one can run after another. */
#define __device__
#define __global__
static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim;
static void __threadfence_system() {}

#include "blocks.cu"

extern "C" void run_grid(void (*kernel)(Copy), int rank, unsigned blocks, unsigned threads, const Copy* copy) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(*copy);
  }
}
