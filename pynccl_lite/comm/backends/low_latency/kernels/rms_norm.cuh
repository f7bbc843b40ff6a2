// residual += sum; x = rms_norm(residual) * (weight_offset + weight). A block takes one row at a time.
#pragma once
#include "packets.cuh"

template <class Number>
__device__ inline Number sum_over_warp(Number value) {
  for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  return value;
}

// Calls in a row alternate their `parity`, so that one barrier each is enough.
template <class Number>
__device__ inline Number sum_over_block(Number value, int parity) {
  __shared__ Number of_warps[2][MAX_THREADS / WARP];
  const int lane = threadIdx.x % WARP;
  value = sum_over_warp(value);
  if (lane == 0) of_warps[parity][threadIdx.x / WARP] = value;
  __syncthreads();
  return sum_over_warp(lane < blockDim.x / WARP ? of_warps[parity][lane] : 0);
}

__device__ inline float inverse_sqrt(float value) { return rsqrt(value); }

// Not rsqrt, with which NVRTC 12.4 to 13.2 let a warp reach `sum_over_block` before its lanes have reconverged.
__device__ inline double inverse_sqrt(double value) { return 1 / sqrt(value); }

// `sum_of` takes this thread's packet of x to the ranks' sum of it. Every warp must reach into the row.
template <class Type, class SumOf>
__device__ inline void add_and_normalize(const Call& call, SumOf sum_of) {
  using Number = typename Type::Number;
  const Row weights = {const_cast<char*>(call.weight), call.row_bytes};
  const int stride = blockDim.x * sizeof(Packet);
  int parity = 0;
  for (u64 row = blockIdx.x; row < call.rows; row += gridDim.x, parity ^= 1) {
    const Row x = {call.x + row * call.row_bytes, call.row_bytes};
    const Row residuals = {call.out + row * call.row_bytes, call.row_bytes};
    Packet residual;
    Number squares = 0;
    int offset = threadIdx.x * sizeof(Packet);
    for (;; offset += stride) {
      const Packet own = x.load(offset);
      residual = residuals.load(offset);
      if (offset < call.row_bytes) prefetch_l1(call.weight + offset);  // at 8 ranks, no registers are free for it yet
      Type total(sum_of(own));
      add(total, residual);
      residual = total.rounded();
      residuals.store(offset, residual);
      for (Number value : Type(residual).at) squares += value * value;
      if (!x.reaches_warp(offset + stride)) break;
    }

    Packet weight = weights.load(offset);
    const Number scale = inverse_sqrt(sum_over_block(squares, parity) * Number(call.per_element) + Number(call.eps));
    for (;; offset -= stride) {  // backwards, since the last packets are still in registers
      Type values(residual), factors(weight);
      for (int i = 0; i < Type::COUNT; ++i) {
        values.at[i] = values.at[i] * scale * (Number(call.weight_offset) + factors.at[i]);
      }
      x.store(offset, values.rounded());
      if (offset < stride) break;
      residual = residuals.load(offset - stride);
      weight = weights.load(offset - stride);
    }
  }
}
