// One warp's exchange with the same warp of every other rank. docs/low-latency.md explains the protocol.
#pragma once
#include "packets.cuh"

constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 EMPTY = 0xffffffff;         // marks a word of an inbox that has not been written yet
constexpr u32 NOT_A_NUMBER = 0x7fff7fff;  // like EMPTY, in all three types
constexpr int TURN_SHIFT = 48;            // a header has the turn's low bits above the call's shape
constexpr int POLLS_PER_CHECK = 1024;     // a check reads the host's memory, which is slow

// An inbox has two of these for each channel, for its even and its odd turns. Both arrays are by sender.
struct alignas(128) Buffer {
  Packet packets[RANKS][WARP];
  u64 headers[16];
};

__device__ inline Packet filled_with(u32 word) { return {word, word, word, word}; }

__device__ inline bool has_empty_word(Packet packet) {
  return max(max(packet.words[0], packet.words[1]), max(packet.words[2], packet.words[3])) == EMPTY;
}

__device__ inline Packet without_empty_words(Packet packet) {
  for (u32& word : packet.words) word = word == EMPTY ? NOT_A_NUMBER : word;
  return packet;
}

// All threads of a warp call each method together, and take the same branches in it. It must take a turn.
class Channel {
 public:
  // A kernel begins with this. It does not wait for the lock's word, so the caller's first loads overlap with that.
  __device__ explicit Channel(const Call& call) : call(call), team(call.team) {
    prefetch_l2(lock());
    wait_for_previous_kernel();
    if (lane() == 0) {
      turn = fetch_or(lock(), BUSY);
      state = State(load_relaxed(&team.state->stopped));
    }
  }

  __device__ ~Channel() {
    __syncwarp();
    if (state != REFUSED && lane() == 0) store_relaxed(lock(), (turn + 1) << 1);
  }

  // The ranks' sum of this thread's packet, or NaN if the warp has failed. It takes one turn.
  template <class Type, bool TWO_SHOT>
  __device__ Packet all_reduce(Packet own) {
    begin_turn();
    if (state != RUNNING) return filled_with(NOT_A_NUMBER);
    own = without_empty_words(own);

    // In one shot every rank makes the sum. In two shots the channel's owner does, and sends it to the others.
    const int owner = TWO_SHOT ? index() % RANKS : RANK;
    if (owner != RANK) {
      Packet sum[1];
      send(owner, own);
      send_header();
      return receive(owner, sum) ? sum[0] : filled_with(NOT_A_NUMBER);
    }
    if (!TWO_SHOT) send_to_others(own);
    send_header();
    Packet packets[RANKS];
    packets[RANK] = own;
    if (!receive(0, packets)) return filled_with(NOT_A_NUMBER);
    Type sum(packets[0]);
    for (int rank = 1; rank < RANKS; ++rank) add(sum, packets[rank]);
    if (!TWO_SHOT) return sum.rounded();
    const Packet result = without_empty_words(sum.rounded());
    send_to_others(result);
    return result;
  }

 private:
  enum State : u32 { NEW, NEW_BUT_STOPPED, RUNNING, FAILED, REFUSED };  // the first two are values of `stopped`

  const Call& call;
  const Team& team;
  // Until the first turn begins, only lane 0 has these two, and `turn` is the whole word of the lock.
  State state = NEW;
  u32 turn = 0;

  __device__ static int lane() { return threadIdx.x % WARP; }
  __device__ static int index() { return (blockIdx.x * blockDim.x + threadIdx.x) / WARP; }
  __device__ u32* lock() const { return team.state->locks[index()]; }
  __device__ u64 header() const { return u64(turn) << TURN_SHIFT | call.shape; }

  // This turn's, in a rank's inbox. The offset has 32 bits, or a pointer for each rank would be kept in registers.
  __device__ Buffer& buffer_of(int rank) const {
    const u32 offset = (2 * index() + turn % 2) * u32(sizeof(Buffer));
    return *reinterpret_cast<Buffer*>(static_cast<char*>(team.inboxes[rank]) + offset);
  }

  __device__ void begin_turn() {
    if (state >= RUNNING) {
      // Between launches, it is the end of a kernel that puts one turn's clearing before the next turn's header.
      __syncwarp();
      fence_system();
      __syncwarp();
      ++turn;
      return;
    }
    const u32 word = __shfl_sync(ALL_LANES, turn, 0);
    turn = word >> 1;
    state = __shfl_sync(ALL_LANES, u32(state), 0) == NEW ? RUNNING : FAILED;
    if (word & BUSY) {
      fail(OVERLAPPED, header(), 0);
      state = REFUSED;
    }
  }

  __device__ void send(int rank, Packet packet) const {
    store_relaxed(&buffer_of(rank).packets[RANK][lane()], packet);
  }

  __device__ void send_to_others(Packet packet) const {
#pragma unroll
    for (int distance = 1; distance < RANKS; ++distance) send((RANK + distance) % RANKS, packet);
  }

  // Lane r sends rank r our header, and waits for rank r's.
  __device__ static bool has_peer() { return lane() < RANKS && lane() != RANK; }

  __device__ void send_header() const {
    if (has_peer()) store_relaxed(&buffer_of(lane()).headers[RANK], header());
  }

  // Wait for the packets of the other ranks from `first` on, and for all ranks' headers to equal ours. Then clear them.
  template <int COUNT>
  __device__ bool receive(int first, Packet (&packets)[COUNT]) {
    Buffer& buffer = buffer_of(RANK);
    auto for_each_sender = [&](auto function) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        if (first + i != RANK) function(first + i, &buffer.packets[first + i][lane()], packets[i]);
      }
    };
    u64 began = 0;
    for (u32 polls = 1;; ++polls) {
      for_each_sender([](int, Packet* slot, Packet& packet) { packet = load_relaxed(slot); });
      const u64 its_header = has_peer() ? load_relaxed(&buffer.headers[lane()]) : header();
      bool is_waiting = its_header != header();
      for_each_sender([&](int, Packet*, Packet& packet) { is_waiting |= has_empty_word(packet); });
      if (!__any_sync(ALL_LANES, is_waiting)) break;
      if (polls % POLLS_PER_CHECK) continue;

      u32 incomplete = 0;
      for_each_sender([&](int rank, Packet*, Packet& packet) { incomplete |= has_empty_word(packet) << rank; });
      if (!began) began = nanoseconds();
      if (gives_up(its_header, incomplete, max(nanoseconds(), began) - began)) return false;
    }
    // Only now is this block known to be running on all ranks. Started sooner, the next kernel's blocks could fill the
    // GPU while they wait, and keep out another kernel that some rank needs first.
    let_next_kernel_start();
    for_each_sender([](int, Packet* slot, Packet&) { store_relaxed(slot, filled_with(EMPTY)); });
    return true;
  }

  __device__ bool gives_up(u64 its_header, u32 incomplete, u64 waited_ns) {
    u32 absent = __ballot_sync(ALL_LANES, (its_header ^ header()) >> TURN_SHIFT);
    Failure failure = MISMATCHED;
    if (absent || !__any_sync(ALL_LANES, its_header != header())) {
      if (__any_sync(ALL_LANES, load_relaxed(&team.state->stopped) | load_relaxed(&team.status->stop))) {
        failure = STOPPED;
      } else if (__any_sync(ALL_LANES, waited_ns > load_relaxed(&team.status->timeout_ns))) {
        failure = TIMED_OUT;
      } else {
        return false;
      }
    }
    // An owner that lacks another rank's packet is only a victim, so packets count only if all headers have come.
    for (int step = 1; step < WARP; step *= 2) incomplete |= __shfl_xor_sync(ALL_LANES, incomplete, step);
    fail(failure, its_header, absent ? absent : incomplete);
    return true;
  }

  // Stop this rank's other warps and later launches. The first to fail tells the host why.
  __device__ void fail(Failure failure, u64 its_header, u32 absent) {
    state = FAILED;
    if (__any_sync(ALL_LANES, lane() == 0 && !fetch_or(&team.state->stopped, 1))) {
      if (lane() < RANKS) store_relaxed(&team.status->headers[lane()], its_header);
      if (lane() == 0) store_relaxed(&team.status->absent, absent);
      __syncwarp();
      fence_system();
      if (lane() == 0) store_relaxed(&team.status->failure, failure);
    }
    hold();
  }

  // While the kernel runs, no work after it on the stream can read its NaN.
  __device__ void hold() const {
    const u64 until = nanoseconds() + load_relaxed(&team.status->hold_ns);
    // Not ||, whose branch would let the lanes vote apart.
    while (!__any_sync(ALL_LANES, (nanoseconds() >= until) | load_relaxed(&team.status->stop))) {
    }
  }
};
