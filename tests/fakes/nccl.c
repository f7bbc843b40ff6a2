/* A libnccl that records its arguments and moves nothing. The compiler holds it to the real header. */
#include <nccl.h>
#include <unistd.h>

#include "record.h"

#define FIRST_HANDLE 0x7abc00000000ul
static struct { int rank, size; } comms[4096];
static int made, polls;

static ncclComm_t new_comm(int rank, int size) {
  comms[made].rank = rank;
  comms[made].size = size;
  return (ncclComm_t)(FIRST_HANDLE + made++);
}

ncclResult_t ncclGetVersion(int *version) { *version = setting("FAKE_VERSION", VERSION); return 0; }
const char *ncclGetErrorString(ncclResult_t result) { return "the meaning of the code"; }
const char *ncclGetLastError(ncclComm_t comm) { return "the last warning"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  for (int i = 0; i < 128; i++) id->internal[i] = (char)(i * 2);
  return 0;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  char hex[257];
  for (int i = 0; i < 128; i++) sprintf(hex + 2 * i, "%02x", (unsigned char)id.internal[i]);
  *comm = new_comm(rank, size);
  int result = RECORD("%d 0x1%s %d %u %d", size, hex, rank, config->magic, config->blocking);
  sleep(setting("FAKE_INIT_SECONDS", 0));
  return result;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config) {
  *child = color == NCCL_SPLIT_NOCOLOR ? NULL : new_comm(1, 2);
  int result = RECORD("%lu %d %d", N(comm), color, key);
  sleep(setting("FAKE_INIT_SECONDS", 0));
  return result;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { *rank = comms[N(comm) - FIRST_HANDLE].rank; return 0; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { *size = comms[N(comm) - FIRST_HANDLE].size; return 0; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return RECORD("%lu", N(comm)); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return RECORD("%lu", N(comm)); }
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
#define TO_PEER return RECORD("%lu %zu %d %d %lu %lu", N(x), count, type, peer, N(comm), N(stream))

ncclResult_t ncclAllReduce(DATA, ncclRedOp_t op, WHERE) { WITH(op); }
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
