/* Stands in for kernels/ptx.cuh and for CUDA itself, so that a C++ compiler runs the kernels' own source on the CPU.
   A launch runs its blocks one after another. A block's threads are coroutines, which switch wherever they meet. */
#pragma once
#undef _FORTIFY_SOURCE /* it forbids jumps between stacks */
#include <sched.h>
#include <setjmp.h>
#include <time.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "abi.cuh"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static thread_local
#define RANK emulated_rank
using std::max;
using std::min;

static thread_local int emulated_rank;
static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

struct Barrier { unsigned arrived, generation; };
struct Block {
  struct { jmp_buf place; bool done; alignas(16) char stack[16 << 10]; } threads[MAX_THREADS];
  jmp_buf scheduler;
  Barrier of_block, of_warps[MAX_THREADS / WARP];
  u64 offers[MAX_THREADS / WARP][2][WARP];
  void (*kernel)(Call);
  const Call* call;
};
static thread_local Block* block;

static void yield() {
  if (!_setjmp(block->threads[threadIdx.x].place)) _longjmp(block->scheduler, 1);
}

static void wait_at(Barrier& barrier, unsigned count) {
  const unsigned generation = barrier.generation;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  do yield();
  while (barrier.generation == generation);
}

static void run_thread() {
  while (true) {
    yield();
    block->kernel(*block->call);
    block->threads[threadIdx.x].done = true;
  }
}

static __attribute__((noinline)) void resume() {
  if (!_setjmp(block->scheduler)) _longjmp(block->threads[threadIdx.x].place, 1);
}

static __attribute__((noinline)) void start() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {block->threads[threadIdx.x].stack, 0, sizeof block->threads[0].stack};
  makecontext(&context, run_thread, 0);
  if (!_setjmp(block->scheduler)) setcontext(&context);
}

extern "C" void run_grid(void (*kernel)(Call), int rank, unsigned blocks, unsigned threads, const Call* call) {
  std::unique_ptr<Block> own(block = new Block);
  block->kernel = kernel, block->call = call, block->of_block = {};
  for (Barrier& barrier : block->of_warps) barrier = {};
  emulated_rank = rank, gridDim.x = blocks, blockDim.x = threads;
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) start();
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned i = 0; i < threads; ++i) block->threads[i].done = false;
    for (unsigned sweeps = 1, running = 1; running; ++sweeps) {
      running = 0;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (!block->threads[threadIdx.x].done) ++running, resume();
      }
      if (sweeps % 16 == 0) sched_yield();
    }
  }
}

inline void __syncthreads() { wait_at(block->of_block, blockDim.x); }
inline void __syncwarp() { wait_at(block->of_warps[threadIdx.x / WARP], WARP); }

template <class T>
const u64* offers_of_all_lanes(T value) {
  u64* offers = block->offers[threadIdx.x / WARP][block->of_warps[threadIdx.x / WARP].generation % 2];
  offers[threadIdx.x % WARP] = 0;
  memcpy(&offers[threadIdx.x % WARP], &value, sizeof value);
  __syncwarp();
  return offers;
}
template <class T>
T __shfl_sync(u32, T value, int lane) {
  memcpy(&value, offers_of_all_lanes(value) + lane, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(u32 mask, T value, int distance) { return __shfl_sync(mask, value, threadIdx.x % WARP ^ distance); }
inline u32 __ballot_sync(u32, int predicate) {
  const u64* offers = offers_of_all_lanes(predicate);
  u32 bits = 0;
  for (int lane = 0; lane < WARP; ++lane) bits |= u32(offers[lane] != 0) << lane;
  return bits;
}
inline int __any_sync(u32 mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }

template <class T>
T load_relaxed(const T* address) { return __atomic_load_n(address, __ATOMIC_ACQUIRE); }
template <class T, class Value>
void store_relaxed(T* address, Value value) { __atomic_store_n(address, T(value), __ATOMIC_RELEASE); }
inline Packet load_relaxed(const Packet* address) {
  Packet packet;
  for (int i = 0; i < 4; ++i) packet.words[i] = load_relaxed(&address->words[i]);
  return packet;
}
inline Packet load_relaxed(Packet* address) { return load_relaxed(static_cast<const Packet*>(address)); }
inline void store_relaxed(Packet* address, Packet packet) {
  for (int i = 0; i < 4; ++i) store_relaxed(&address->words[i], packet.words[i]);
}
inline u32 fetch_or(u32* address, u32 bits) { return __atomic_fetch_or(address, bits, __ATOMIC_SEQ_CST); }
inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void prefetch_l1(const void*) {}
inline void prefetch_l2(const void*) {}
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

template <class To, class From>
To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}
template <class T>
T rsqrt(T value) { return 1 / std::sqrt(value); }
inline float __uint_as_float(u32 bits) { return bit_cast<float>(bits); }

inline float from_float16(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent ? std::ldexp(float(1024 + fraction), exponent - 25) : std::ldexp(float(fraction), -24);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}
inline u32 to_float16(float value) {
  if (value != value) return 0x7fff;
  const float size = min(std::fabs(value), 65536.f);
  const int exponent = size ? max(std::ilogb(size), -14) : -14;
  return std::signbit(value) << 15 | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}
inline u32 to_bfloat16(float value) {
  const u32 bits = bit_cast<u32>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline u32 to_float16_pair(float first, float second) { return to_float16(first) | to_float16(second) << 16; }
inline u32 to_bfloat16_pair(float first, float second) { return to_bfloat16(first) | to_bfloat16(second) << 16; }
