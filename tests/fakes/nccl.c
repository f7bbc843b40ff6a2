/* A libnccl that records its arguments and moves nothing. The compiler holds it to the real header. */
#include <nccl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <unistd.h>

#include "record.h"

#define FIRST_HANDLE 0x7abc00000000ul
static volatile struct { int rank, size, aborted, warm; } comms[4096];
static int made, polls;

static ncclComm_t new_comm(int rank, int size) {
  int index = __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED);
  comms[index].rank = rank;
  comms[index].size = size;
  return (ncclComm_t)(FIRST_HANDLE + index);
}

/* While the variable is set, a call waits as NCCL does for a peer: until its communicator is aborted. */
static void stall(const char *variable, ncclComm_t comm) {
  if (!setting(variable, 0)) return;
  record("stalled", "");
  while (!comms[N(comm) - FIRST_HANDLE].aborted && setting(variable, 0)) usleep(1000);
  usleep(100000);
  record("ncclReturned", "");
}

ncclResult_t ncclGetVersion(int *version) { *version = setting("FAKE_VERSION", VERSION); return 0; }
const char *ncclGetErrorString(ncclResult_t result) { return "the meaning of the code"; }
const char *ncclGetLastError(ncclComm_t comm) { return "the last warning"; }

/* With FAKE_THREADS set, ranks are threads of this process, and a communicator's first all-reduce sums one float. */
static void warm_up(const float *x, float *out, ncclComm_t comm) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static volatile int arrived, rounds;
  static volatile float sum, result;
  int index = N(comm) - FIRST_HANDLE;
  if (!setting("FAKE_THREADS", 0) || comms[index].warm++) return;
  pthread_mutex_lock(&lock);
  int round = rounds;
  sum += *x;
  if (++arrived == comms[index].size) result = sum, sum = arrived = 0, rounds++;
  pthread_mutex_unlock(&lock);
  while (round == rounds && !comms[index].aborted) usleep(1000);
  *out = result;
}

/* With FAKE_ID_FAMILY set to 4 or 6, it holds a loopback address, where NCCL's has that of its bootstrap. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  struct sockaddr_in four = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
  for (int i = 0; i < 128; i++) id->internal[i] = (char)(i * 2);
  if (setting("FAKE_ID_FAMILY", 0) == 4) memcpy(id->internal + 8, &four, sizeof four);
  if (setting("FAKE_ID_FAMILY", 0) == 6) memcpy(id->internal + 8, &six, sizeof six);
  return 0;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  char hex[257];
  for (int i = 0; i < 128; i++) sprintf(hex + 2 * i, "%02x", (unsigned char)id.internal[i]);
  *comm = new_comm(rank, size);
  int result = RECORD("%d 0x1%s %d %u %d", size, hex, rank, config->magic, config->blocking);
  record("config", "%d %d %zu", config->minCTAs, config->maxCTAs, config->commName ? strlen(config->commName) : 0);
  record("policy", "%d", config->CTAPolicy);
  stall("FAKE_STALL_INIT", *comm);
  return result;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  *comm = new_comm(rank, size);
  return RECORD("%d %d %d", size, id.internal[127] & 255, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config) {
  *child = color == NCCL_SPLIT_NOCOLOR ? NULL : new_comm(1, 2);
  int result = RECORD("%lu %d %d", N(comm), color, key);
  stall("FAKE_STALL_INIT", comm);
  return result;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { *rank = comms[N(comm) - FIRST_HANDLE].rank; return 0; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { *size = comms[N(comm) - FIRST_HANDLE].size; return 0; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return RECORD("%lu", N(comm)); }
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comms[N(comm) - FIRST_HANDLE].aborted = 1;
  return RECORD("%lu", N(comm));
}
#if VERSION >= 22703
static void *last_windows[8]; /* by rank */
ncclResult_t ncclMemAlloc(void **address, size_t size) {
  *address = setting("FAKE_REAL_MEMORY", 0) ? aligned_alloc(4096, size + 4096) : (void *)(0x710000000000ul + (N(++made) << 24));
  return RECORD("%zu", size);
}
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address) {
  *address = peer == setting("FAKE_UNREACHABLE", -1) ? NULL : last_windows[peer];
  return 0;
}
ncclResult_t ncclMemFree(void *address) { return RECORD("%lu", N(address)); }
ncclResult_t ncclCommRegister(const ncclComm_t comm, void *x, size_t size, void **handle) { *handle = x; return RECORD("%lu %zu", N(x), size); }
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle) { return RECORD("%lu", N(handle)); }
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *x, size_t size, ncclWindow_t *window, int flags) {
  *window = last_windows[comms[N(comm) - FIRST_HANDLE].rank % 8] = x;
  return RECORD("%lu %zu %d", N(x), size, flags);
}
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) { return RECORD("%lu", N(window)); }
#endif
#if VERSION >= 22809 /* later in NCCL itself */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) { return RECORD("%lu %d", N(comm), flags); }
ncclResult_t ncclCommResume(ncclComm_t comm) { return RECORD("%lu", N(comm)); }
#endif
ncclResult_t ncclGroupStart() { return RECORD(""); }
ncclResult_t ncclGroupEnd() { return RECORD(""); }

/* With FAKE_SLOW set, two polls in three find the communicator still in progress. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  *state = setting("FAKE_ASYNC_ERROR", 0);
  if (setting("FAKE_SLOW", 0)) {
    *state = ++polls % 3 ? ncclInProgress : ncclSuccess;
    RECORD("%d", *state);
  }
  return 0;
}

#define DATA const void *x, void *out, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream
#define WITH_NONE return RECORD("%lu %lu %zu %d %lu %lu", N(x), N(out), count, type, N(comm), N(stream))
#define WITH(one) return RECORD("%lu %lu %zu %d %d %lu %lu", N(x), N(out), count, type, one, N(comm), N(stream))
#define TO_PEER stall("FAKE_STALL", comm); return RECORD("%lu %zu %d %d %lu %lu", N(x), count, type, peer, N(comm), N(stream))

ncclResult_t ncclAllReduce(DATA, ncclRedOp_t op, WHERE) { stall("FAKE_STALL", comm); warm_up(x, out, comm); WITH(op); }
ncclResult_t ncclReduceScatter(DATA, ncclRedOp_t op, WHERE) { WITH(op); }
ncclResult_t ncclBroadcast(DATA, int root, WHERE) { WITH(root); }
ncclResult_t ncclAllGather(DATA, WHERE) { WITH_NONE; }
ncclResult_t ncclSend(const void *x, size_t count, ncclDataType_t type, int peer, WHERE) { TO_PEER; }
ncclResult_t ncclRecv(void *x, size_t count, ncclDataType_t type, int peer, WHERE) { TO_PEER; }
ncclResult_t ncclReduce(DATA, ncclRedOp_t op, int root, WHERE) {
  return RECORD("%lu %lu %zu %d %d %d %lu %lu", N(x), N(out), count, type, op, root, N(comm), N(stream));
}

#if VERSION >= 22803
ncclResult_t ncclAlltoAll(DATA, WHERE) { WITH_NONE; }
ncclResult_t ncclGather(DATA, int root, WHERE) { WITH(root); }
ncclResult_t ncclScatter(DATA, int root, WHERE) { WITH(root); }
#endif
