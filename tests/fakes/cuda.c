/* A libcuda with two GPUs that run only what kernels.h emulates.
   Bits 40 to 43 of an address are its GPU, plus one. */
#include <dlfcn.h>

#include "record.h"

typedef unsigned long handle;
static handle handles = 0x5def00000000ul, capturing, captures;
enum { EVENTS = 1 << 16 };
static struct { long number, captured; } events[EVENTS];
long records;
static __thread handle contexts[16];
static __thread int depth, mode;

int cuInit(unsigned flags) { return RECORD(""); }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_FAKE"; return 0; }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA", 13000); return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Fake GPU"); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0xa0 + device, 16); return 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) { strcpy(id, "0000:01:00.0"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = setting("FAKE_COMPUTE", 9); return 0; }

int cuDevicePrimaryCtxRetain(handle *context, int device) { *context = device + 1; return RECORD("%d", device); }
int cuCtxGetDevice(int *device) { *device = contexts[depth] - 1; return contexts[depth] ? 0 : 201; }
int cuCtxSynchronize(void) { return RECORD(""); }
int cuCtxSetCurrent(handle context) { contexts[depth] = context; return 0; }
int cuCtxPushCurrent_v2(handle context) { contexts[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(handle *context) { *context = contexts[depth--]; return 0; }
int cuThreadExchangeStreamCaptureMode(int *other) { int old = mode; mode = *other; *other = old; return 0; }

int cuPointerGetAttribute(int *device, int attribute, handle address) {
  *device = (address >> 40 & 15) - 1;
  return *device < 0;
}

int cuMemAlloc_v2(void **address, size_t size) { *address = calloc(size, 1); return 0; }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { *address = malloc(size); memset(*address, 7, size); return 0; }
int cuMemsetD8Async(void *to, unsigned char byte, size_t size, handle stream) { memset(to, byte, size); return 0; }
int cuMemFree_v2(void *address) { free(address); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, handle stream) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, handle stream) { memcpy(to, from, size); return 0; }

int cuStreamCreate(handle *stream, unsigned flags) { *stream = ++handles; return 0; }
int cuStreamDestroy_v2(handle stream) { return 0; }
int cuStreamSynchronize(handle stream) { return 0; }
int cuStreamWaitEvent(handle stream, handle event, unsigned flags) { return RECORD("%lu", stream); }
int cuEventCreate(handle *event, unsigned flags) { *event = ++handles; return 0; }

/* An event is reached unless FAKE_BUSY is set, or it was recorded after the n-th of all, with FAKE_STUCK_AFTER=n. */
int cuEventRecord(handle event, handle stream) {
  events[event % EVENTS].number = ++records;
  events[event % EVENTS].captured = stream && stream == capturing;
  return RECORD("%lu", stream);
}
int cuEventQuery(handle event) {
  if (events[event % EVENTS].captured) return capturing ? record("invalidated_capture", "") + 907 : 1;
  return setting("FAKE_BUSY", 0) || events[event % EVENTS].number > setting("FAKE_STUCK_AFTER", records) ? 600 : 0;
}
int cuEventRecordWithFlags(handle event, handle stream, unsigned flags) { return stream == capturing ? RECORD("%u", flags) : 401; }
int cuEventElapsedTime(float *milliseconds, handle start, handle end) { *milliseconds = end > start ? 3 : 0; return 0; }
int cuEventDestroy_v2(handle event) { return 0; }

int cuStreamIsCapturing(handle stream, int *status) { *status = stream && stream == capturing; return 0; }

/* A graph holds only markers. A replay runs them in order, and the one that was left behind last. With
   FAKE_REPLAY_STOPS_AT=n it gets no further than the n-th. The graph lives on in its executable. */
struct marker { unsigned long *word; unsigned begun; };
static struct graph { struct marker markers[64], end; int count; void (*destructor)(void *), *argument; } *graph;
static handle last_node;

int cuStreamGetCaptureInfo_v2(handle stream, int *status, handle *id, struct graph **its, handle **nodes, size_t *count) {
  if (id) *id = captures;
  if (its) *its = graph;
  if (nodes) *nodes = &last_node, *count = 1;
  return cuStreamIsCapturing(stream, status);
}
int cuStreamUpdateCaptureDependencies(handle stream, handle *nodes, size_t count, unsigned flags) {
  graph->end = graph->markers[--graph->count];
  last_node = nodes[0];
  return 0;
}
int cuGraphAddDependencies(struct graph *graph, handle *from, handle *to, size_t count) { return 0; }
int cuGraphRemoveDependencies(struct graph *graph, handle *from, handle *to, size_t count) { return 0; }
int cuUserObjectCreate(handle *object, void *argument, void (*destructor)(void *)) {
  graph->destructor = destructor, graph->argument = argument;
  return 0;
}
int cuGraphRetainUserObject(struct graph *graph, handle object, unsigned count, unsigned flags) { return 0; }
int cuStreamBeginCapture_v2(handle stream, int mode) {
  capturing = stream, ++captures, graph = calloc(1, sizeof *graph);
  return RECORD("%lu", stream);
}
int cuStreamEndCapture(handle stream, struct graph **result) { capturing = 0; *result = graph; return RECORD("%lu", stream); }
int cuGraphInstantiateWithFlags(handle *executable, handle graph, handle flags) { *executable = graph; return 0; }
int cuGraphLaunch(struct graph *graph, handle stream) {
  long stop = setting("FAKE_REPLAY_STOPS_AT", 0);
  for (int i = 0; i < (stop ? stop : graph->count); i++) *(unsigned *)graph->markers[i].word = graph->markers[i].begun;
  if (graph->count && !stop) *graph->end.word = (*graph->end.word | 0xffffffff) + 1;
  return RECORD("%lu", stream);
}
int cuGraphExecDestroy(struct graph *graph) {
  if (graph->destructor) graph->destructor(graph->argument);
  return RECORD("");
}
int cuGraphDestroy(handle graph) { return 0; }

/* A "cubin" is a rank and the path of a library that was built with kernels.h. A launch returns when it has run.
   PTX is taken to be the markers'. */
struct kernel { void *library, *function; int rank; };
struct config { unsigned grid[3], block[3], shared; handle stream; };

int cuModuleLoadData(struct kernel **module, const char *cubin) {
  *module = calloc(1, sizeof **module);
  if (cubin[0] == '.') return 0;
  (*module)->rank = cubin[0] - '0';
  (*module)->library = dlopen(cubin + 1, RTLD_NOW);
  return (*module)->library ? 0 : 200;
}
int cuModuleGetFunction(struct kernel **kernel, struct kernel *module, const char *name) {
  *kernel = memcpy(malloc(sizeof *module), module, sizeof *module);
  if (!module->library) return 0;
  (*kernel)->function = dlsym(module->library, name);
  return (*kernel)->function ? 0 : 500;
}
int cuLaunchKernelEx(struct config *config, struct kernel *kernel, void **arguments, void **extra) {
  if (!kernel->library) {
    graph->markers[graph->count++] = *(struct marker *)arguments[0];
    last_node = ++handles;
    return record("marker", "%lu", config->stream);
  }
  void (*run_grid)(void *, int, unsigned, unsigned, void *) = dlsym(kernel->library, "run_grid");
  int result = RECORD("%d %u %u %lu", kernel->rank, config->grid[0], config->block[0], config->stream);
  if (!config->grid[0] || !config->block[0] || config->block[0] > 1024) return 1;
  if (!result && !(config->stream && config->stream == capturing) && !setting("FAKE_SKIP_KERNELS", 0))
    run_grid(kernel->function, kernel->rank, config->grid[0], config->block[0], arguments[0]);
  return result;
}
