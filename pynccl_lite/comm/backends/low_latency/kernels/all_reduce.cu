// The all-reduce, alone and fused with the norm. RANK and RANKS are defined when it is compiled.
#include "channel.cuh"
#include "rms_norm.cuh"

template <class Type, bool TWO_SHOT>
__device__ inline void all_reduce(const Call& call) {
  Channel channel(call);
  const Row x = {call.x, call.row_bytes}, out = {call.out, call.row_bytes};
  int offset = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(Packet);
  // Each warp takes a turn even if it has no data: an empty call, too, must be compared with the other ranks'.
  do {
    out.store(offset, channel.all_reduce<Type, TWO_SHOT>(x.load(offset)));
    offset += gridDim.x * blockDim.x * sizeof(Packet);
  } while (x.reaches_warp(offset));
}

template <class Type, bool TWO_SHOT>
__device__ inline void all_reduce_rms_norm(const Call& call) {
  Channel channel(call);
  add_and_normalize<Type>(call, [&](Packet own) { return channel.all_reduce<Type, TWO_SHOT>(own); });
}

#define KERNEL(name, ...)                                                                             \
  extern "C" __global__ void __launch_bounds__(MAX_THREADS) name(const __grid_constant__ Call call) { \
    __VA_ARGS__(call);                                                                                \
  }

// A single kernel that chose between one shot and two as it ran would be slower at both.
#define KERNELS(function, dtype, Type)                         \
  KERNEL(one_shot_##function##_##dtype, function<Type, false>) \
  KERNEL(two_shot_##function##_##dtype, function<Type, true>)

KERNELS(all_reduce, float16, Float16)
KERNELS(all_reduce, bfloat16, Bfloat16)
KERNELS(all_reduce, float32, Float32)
KERNELS(all_reduce_rms_norm, float16, Float16)
KERNELS(all_reduce_rms_norm, bfloat16, Bfloat16)
KERNELS(all_reduce_rms_norm, float32, Float32)
