// A pretended H100 (two of them): CUDA's runtime and driver with host memory, and launches that do nothing.
#define _GNU_SOURCE
#include <cuda.h>
#include <driver_types.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

long mock_syncs;
static void* capturing;  // the stream that is being captured
static int is_invalid;   // its capture has met a call that waits
static long captures;    // torch keeps state by the id of a capture, so no two may share one
static __thread int device;
static long serial = 16;
#define HANDLE (void*)__atomic_add_fetch(&serial, 16, __ATOMIC_RELAXED)
#define MEMORY (16UL << 30)

int cudaGetDeviceCount(int* n) { return *n = 2, 0; }
int cudaGetDevice(int* d) { return *d = device, 0; }
int cudaSetDevice(int d) { return device = d, 0; }
int cudaDriverGetVersion(int* v) { return *v = 13000, 0; }
int cudaRuntimeGetVersion(int* v) { return *v = 13000, 0; }
int cudaMalloc(void** p, size_t n) { return posix_memalign(p, 512, n) ? 2 : 0; }
int cudaHostAlloc(void** p, size_t n, unsigned f) { return cudaMalloc(p, n); }
int cudaFree(void* p) { return free(p), 0; }
int cudaFreeHost(void* p) { return free(p), 0; }
int cudaMemcpy(void* a, void* b, size_t n, int k) { return memmove(a, b, n), 0; }
int cudaMemcpyAsync(void* a, void* b, size_t n, int k, void* s) { return memmove(a, b, n), 0; }
int cudaMemsetAsync(void* a, int v, size_t n, void* s) { return memset(a, v, n), 0; }
int cudaMemGetInfo(size_t* a, size_t* b) { return *a = *b = MEMORY, 0; }
int cudaDeviceSynchronize() { return mock_syncs++, is_invalid |= !!capturing, capturing ? cudaErrorStreamCaptureUnsupported : 0; }
int cudaStreamSynchronize(void* s) { return s == capturing || !capturing ? cudaDeviceSynchronize() : 0; }
int cudaDeviceGetStreamPriorityRange(int* a, int* b) { return *a = 0, *b = -5, 0; }
int cudaStreamCreateWithPriority(void** s, unsigned f, int p) { return *s = HANDLE, 0; }
int cudaEventCreateWithFlags(void** e, unsigned f) { return *e = HANDLE, 0; }
int cudaEventElapsedTime(float* ms, void* a, void* b) { return *ms = 25, 0; }
int cudaStreamIsCapturing(void* s, int* status) { return *status = s && s == capturing ? 1 + is_invalid : 0, 0; }
int cudaStreamGetCaptureInfo(void* s, int* status, unsigned long long* id) { if (id) *id = captures; return cudaStreamIsCapturing(s, status); }
int cudaStreamBeginCapture(void* s, int mode) { return captures++, capturing = s, is_invalid = 0; }
int cudaStreamEndCapture(void* s, void** graph) { return capturing = 0, *graph = is_invalid ? 0 : HANDLE, is_invalid ? cudaErrorStreamCaptureInvalidated : 0; }
int cudaGraphGetNodes(void* graph, void* nodes, size_t* n) { return *n = 1, 0; }
int cudaGraphInstantiateWithFlags(void** made, void* graph, unsigned long long flags) { return *made = HANDLE, 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes* a, void* p) { return memset(a, 0, sizeof *a), 0; }
static __thread int last;
int cudaGetLastError() { int e = last; return last = 0, e; }
int cudaLaunchKernel() { return last = 801; }  // one of ATen's, which mock.py should have replaced
int __cudaLaunchKernel() { return last = 801; }
int __cudaGetKernel() { return 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp* p, int d) {
  memset(p, 0, sizeof *p), strcpy(p->name, "Mock H100");
  p->major = 9, p->totalGlobalMem = MEMORY, p->multiProcessorCount = 132, p->warpSize = 32, p->l2CacheSize = 1 << 16;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 232448, p->sharedMemPerMultiprocessor = 233472, p->memoryBusWidth = 5120;
  for (int i = 0; i < 3; i++) p->maxThreadsDim[i] = 1024, p->maxGridSize[i] = i ? 65535 : 2147483647;
  return 0;
}
static int attribute(int a) {
  switch (a) {
    case 1: return 1024; case 8: return 49152; case 10: return 32; case 12: case 82: return 65536; case 13: case 36: return 1980000;
    case 16: return 132; case 37: return 5120; case 39: return 2048; case 75: return 9; case 81: return 233472; case 97: return 232448;
  }
  return 0;
}
int cudaDeviceGetAttribute(int* v, int a, int d) { return *v = attribute(a), 0; }
int cudaGetDriverEntryPointByVersion(const char* name, void** f, unsigned v, unsigned long long flags, int* status) {
  *f = dlsym(RTLD_DEFAULT, name);
  if (status) *status = !*f;
  return 0;
}

CUresult cuDriverGetVersion(int* v) { return *v = 13000, 0; }
CUresult cuDeviceGetCount(int* n) { return *n = 2, 0; }
CUresult cuDeviceGet(CUdevice* d, int i) { return *d = i, 0; }
CUresult cuCtxGetDevice(CUdevice* d) { return *d = device, 0; }
CUresult cuCtxGetCurrent(CUcontext* c) { return *c = (void*)16, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* c, CUdevice d) { return *c = (void*)16, 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
CUresult cuDeviceGetAttribute(int* v, CUdevice_attribute a, CUdevice d) { return *v = attribute(a), 0; }
CUresult cuModuleLoad(CUmodule* m, const char* path) { return *m = HANDLE, 0; }
CUresult cuModuleLoadData(CUmodule* m, const void* data) { return *m = HANDLE, 0; }
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, const char* name) { return *f = HANDLE, 0; }
CUresult cuFuncGetAttribute(int* v, CUfunction_attribute a, CUfunction f) { return *v = a == 0 ? 1024 : a == 4 ? 32 : 0, 0; }
CUresult cuPointerGetAttribute(void* v, CUpointer_attribute a, CUdeviceptr p) { return *(CUdeviceptr*)v = p, 0; }
CUresult cuStreamCreate(CUstream* s, unsigned flags) { return *s = HANDLE, 0; }
CUresult cuGetErrorString(CUresult e, const char** text) { return *text = "mock", 0; }
CUresult cuLaunchKernel(CUfunction f, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned g, unsigned h, CUstream s, void** p, void** x) { return 0; }
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** p, void** x) { return 0; }

// These need do nothing. Each is named for the linker alone, since cuda.h declares some with their parameters.
#define IDLE(name) int idle_##name() __asm__(#name); int idle_##name() { return 0; }
IDLE(cudaEventDestroy) IDLE(cudaEventQuery) IDLE(cudaEventRecord) IDLE(cudaEventRecordWithFlags)
IDLE(cudaEventSynchronize) IDLE(cudaStreamQuery) IDLE(cudaStreamWaitEvent) IDLE(cudaPeekAtLastError)
IDLE(cudaThreadExchangeStreamCaptureMode) IDLE(cuInit) IDLE(cuCtxSetCurrent) IDLE(cuCtxGetLimit) IDLE(cuCtxSetLimit)
IDLE(cuFuncSetAttribute) IDLE(cuFuncSetCacheConfig) IDLE(cuModuleUnload) IDLE(cuPointerGetAttributes)
IDLE(cuOccupancyMaxActiveClusters) IDLE(cuTensorMapEncodeTiled) IDLE(cuTensorMapEncodeIm2col) IDLE(cudaGraphLaunch)
IDLE(cudaGraphDestroy) IDLE(cudaGraphExecDestroy)
