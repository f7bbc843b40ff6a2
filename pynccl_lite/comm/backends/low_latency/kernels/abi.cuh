// What the host and the kernels exchange. abi.py has the same structures.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr int MAX_RANKS = 8;
constexpr int MAX_CHANNELS = 1024;
constexpr int MAX_THREADS = 1024;  // in a block

// What one thread moves at a time.
struct alignas(16) Packet {
  u32 words[4];
};

// In this GPU's memory, and never freed: a graph may be replayed after its communicator has gone.
struct DeviceState {
  u32 stopped;  // once set, no launch touches an inbox again
  u32 unused[7];
  u32 locks[MAX_CHANNELS][8];  // only the first word: BUSY, and the channel's next turn above that bit
};
constexpr u32 BUSY = 1;

enum Failure : u32 { NO_FAILURE, TIMED_OUT, MISMATCHED, OVERLAPPED, STOPPED };

// In the host's memory, and never freed either. The host needs no CUDA call to read or write it.
struct HostStatus {
  u64 timeout_ns;          // written by the host
  u64 hold_ns;             // likewise: how long a warp that has failed waits for `stop`
  u32 stop;                // likewise
  u32 failure;             // written by the first warp that fails, after the fields below
  u64 headers[MAX_RANKS];  // each rank's, as that warp last saw them
  u32 absent;              // a mask of the ranks that it still waited for
};

// One rank's view of all ranks.
struct Team {
  void* inboxes[MAX_RANKS];
  DeviceState* state;
  HostStatus* status;
};

// The one argument of every kernel. A plain all-reduce has one row.
struct Call {
  Team team;
  char* x;
  char* out;  // or the residual
  const char* weight;
  u64 shape;  // 48 bits that must be the same on all ranks
  u64 rows;
  int row_bytes;
  double per_element;  // 1 / the length of a row
  double eps;
  double weight_offset;
};
