// Copying scattered rows into a buffer and out of it, for send_blocks and recv_blocks. It never waits for another rank.
// nccl/blocks.py has the same structures.

using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr int TILE_BYTES = 4096;  // of the buffer, for each warp
constexpr int HEADER_WORDS = 5;

struct Header {
  u64 words[HEADER_WORDS];
};

// A message is the chosen rows of the first pool, then those of the second, and so on, with nothing between them.
struct Pool {
  char* address;
  long long stride;
  u64 row_bytes;
  u64 start;  // of its rows in the message
};

// In the host's memory, where the first header that differs from the expected one is left.
struct Mismatch {
  u64 has_happened;  // written last
  u64 peer;
  Header received, expected;
};

struct Copy {
  const Header* expected;
  const Header* received;  // null on the sender
  const Pool* pools;
  const long long* indices;
  char* buffer;
  Mismatch* mismatch;
  u64 pool_count;
  u64 begin, end;  // the part of the message that the buffer holds
  u64 peer;
};

struct alignas(16) Wide {
  u64 halves[2];
};

template <class Word>
__device__ void copy_as(char* to, const char* from, int nbytes) {
  for (int i = threadIdx.x % WARP; i < nbytes / int(sizeof(Word)); i += WARP) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
  }
}

// All lanes of a warp call it alike.
__device__ void copy_bytes(char* to, const char* from, int nbytes) {
  const u64 bits = u64(to) | u64(from) | u64(nbytes);
  if (bits % 16 == 0) {
    copy_as<Wide>(to, from, nbytes);
  } else if (bits % 4 == 0) {
    copy_as<unsigned>(to, from, nbytes);
  } else {
    copy_as<char>(to, from, nbytes);
  }
}

// The last pool that starts at this position or before it, which is never one with empty rows.
__device__ Pool pool_at(const Copy& copy, u64 position) {
  u64 low = 0, high = copy.pool_count;
  while (high - low > 1) {
    const u64 middle = (low + high) / 2;
    if (copy.pools[middle].start <= position) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return copy.pools[low];
}

__device__ bool headers_match(const Copy& copy) {
  bool match = true;
  for (int i = 0; i < HEADER_WORDS; ++i) match &= copy.received->words[i] == copy.expected->words[i];
  return match;
}

__device__ void report_mismatch(const Copy& copy) {
  volatile u64* has_happened = &copy.mismatch->has_happened;
  if (*has_happened) return;
  copy.mismatch->peer = copy.peer;
  copy.mismatch->received = *copy.received;
  copy.mismatch->expected = *copy.expected;
  __threadfence_system();
  *has_happened = 1;
}

extern "C" __global__ void copy_blocks(const Copy copy) {
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (copy.received && !headers_match(copy)) {
    if (thread == 0) report_mismatch(copy);
    return;
  }
  u64 position = copy.begin + thread / WARP * TILE_BYTES;
  const u64 end = position + TILE_BYTES < copy.end ? position + TILE_BYTES : copy.end;
  while (position < end) {
    const Pool pool = pool_at(copy, position);
    const u64 row = (position - pool.start) / pool.row_bytes, offset = (position - pool.start) % pool.row_bytes;
    const int nbytes = pool.row_bytes - offset < end - position ? pool.row_bytes - offset : end - position;
    char* in_pool = pool.address + copy.indices[row] * pool.stride + offset;
    char* in_buffer = copy.buffer + (position - copy.begin);
    if (copy.received) {
      copy_bytes(in_pool, in_buffer, nbytes);
    } else {
      copy_bytes(in_buffer, in_pool, nbytes);
    }
    position += nbytes;
  }
}
