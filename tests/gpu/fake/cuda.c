// A strict fake of the CUDA runtime and driver. __init__.py says what it checks.
//
// One lock guards everything. Each API function starts with ENTER, which takes the lock until the
// function returns, counts the call, and applies the rules that its flags name.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum status {
  OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_PITCH = 12,
  NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NO_PEER_ACCESS = 217,
  INVALID_HANDLE = 400, NOT_READY = 600, PEER_ALREADY_ENABLED = 704, NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_IMPLICIT = 906, CAPTURED_EVENT = 907,
};
enum capture_mode { GLOBAL, THREAD_LOCAL, RELAXED };
enum { HOST = -1, MAX_GPUS = 8, MAX_RANK = 32, MAX_NAMES = 128, EXPORT_UNIT = 2 << 20 };
// Queued work that is only ever polled takes this long. Work that is waited for runs at once.
static const double WORK_SECONDS = 1.0;

typedef struct allocation {
  char *pointer, *bytes;  // The first faults on the host, unless the memory is pinned.
  size_t size;
  int device, fd, imported, opened_on;
  struct allocation *next;
} allocation;

// Copies `width` bytes for each index of `shape`.
typedef struct {
  char *to, *from;
  size_t width;
  int rank;
  long shape[MAX_RANK], to_strides[MAX_RANK], from_strides[MAX_RANK];
} copy;

typedef struct operation {
  enum { COPY, FILL, WAIT } kind;
  copy copy;
  int value, to_is_known, from_is_known;
  struct stream *other;
  long position;
  double queued_at;
  struct operation *next;
} operation;

typedef struct stream {
  int device, blocking, destroyed, capturing, invalidated, mode;
  pthread_t capturer;
  long queued, done;
  operation *first, *last;
  struct stream *next;
} stream;

typedef struct { int device, captured, destroyed; stream *stream; long position; } event;
typedef struct { int pid, fd, gpu; uint32_t inode; unsigned char opaque[48]; } ipc_handle;
typedef struct { int type, device; void *on_device, *on_host; } pointer_attributes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int started, forked, gpu_count, gpus[MAX_GPUS], has_context[MAX_GPUS];
static int peer_enabled[MAX_GPUS][MAX_GPUS], has_peer_access = 1;
static long capacity = 1L << 32, used;
static allocation *allocations;
static stream legacy[MAX_GPUS], *streams;
static __thread int current, thread_mode;

// Counters, injected failures and violations.

static struct counter { char name[64]; long count; int status, failures; } counters[MAX_NAMES];

static struct counter *counter(const char *name) {
  struct counter *found = counters;
  while (*found->name && strcmp(found->name, name)) found++;
  strcpy(found->name, name);
  return found;
}

static int violation(const char *rule, const char *detail) {
  counter("violations")->count++;
  const char *path = getenv("FAKE_CUDA_VIOLATIONS");
  FILE *file = path ? fopen(path, "ae") : stderr;
  fprintf(file, "process %d: %s %s\n", getpid(), rule, detail);
  if (path) fclose(file);
  return INVALID_VALUE;
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void give_lock(void) { pthread_mutex_unlock(&lock); }
static void leave(int *unused) { give_lock(); }
static void in_child(void) { forked = started, give_lock(); }
#define LOCKED __attribute__((cleanup(leave))) int locked = (take_lock(), 0)

const char *fake_counter(int index, long *count) {
  LOCKED;
  *count = counters[index].count;
  return *counters[index].name ? counters[index].name : NULL;
}

void fake_fail(const char *name, int status, int times) {
  LOCKED;
  counter(name)->status = status, counter(name)->failures = times;
}

__attribute__((constructor)) static void set_up(void) {
  const char *text = getenv("CUDA_VISIBLE_DEVICES");
  for (text = text ? text : "0,1"; *text; text++)
    if (*text != ',') gpus[gpu_count++] = *text - '0';
  if ((text = getenv("FAKE_CUDA_CAPACITY"))) capacity = atol(text);
  if ((text = getenv("FAKE_CUDA_PEER_ACCESS"))) has_peer_access = atoi(text);
  for (int device = 0; device < MAX_GPUS; device++) legacy[device].device = device;
  pthread_atfork(take_lock, give_lock, in_child);
}

// The rules of every call.

enum flags {
  NEEDS_CONTEXT = 1,  // The runtime makes a context on the thread's current device for it.
  UNSAFE = 2,         // "Potentially unsafe" during a graph capture, in the words of CUDA's manual.
};

static int enter(const char *name, int flags) {
  if (forked) return violation("a forked child called", name), NOT_INITIALIZED;
  started = 1;
  struct counter *calls = counter(name);
  calls->count++;
  if (calls->failures) return calls->failures--, calls->status;
  if (!gpu_count) return NO_DEVICE;
  if (flags & NEEDS_CONTEXT) has_context[current] = 1;
  int status = OK;
  for (stream *s = streams; s && flags & UNSAFE && thread_mode != RELAXED; s = s->next) {
    if (!s->capturing || s->mode == RELAXED) continue;
    if (pthread_equal(s->capturer, pthread_self()) || (s->mode == GLOBAL && thread_mode == GLOBAL))
      s->invalidated = 1, status = CAPTURE_UNSUPPORTED;
  }
  return status;
}

#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define ENTER(flags) LOCKED; TRY(enter(__func__, flags))
#define CHECK_DEVICE(device) if ((device) < 0 || (device) >= gpu_count) return INVALID_DEVICE

// Devices.

int cudaGetLastError(void) { return OK; }
int cudaGetDeviceCount(int *count) { ENTER(0); *count = gpu_count; return OK; }
int cudaGetDevice(int *device) { ENTER(0); *device = current; return OK; }
int cudaDriverGetVersion(int *version) { *version = 13000; return OK; }
int cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGet(int *handle, int device) { ENTER(0); CHECK_DEVICE(device); *handle = device; return OK; }

int cudaSetDevice(int device) {
  ENTER(0);
  CHECK_DEVICE(device);
  has_context[current = device] = 1;  // As it does since CUDA 12.
  return OK;
}

int cuCtxGetCurrent(void **context) {
  LOCKED;
  if (!started) return NOT_INITIALIZED;
  TRY(enter(__func__, 0));
  *context = has_context[current] ? legacy + current : NULL;
  return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  ENTER(0);
  CHECK_DEVICE(device);
  *flags = 0, *active = has_context[device];
  return OK;
}

// The UUIDs differ only after a zero byte, so a reader that stops there confuses the GPUs.
static void write_uuid(char *uuid, int device) {
  for (int i = 0; i < 16; i++) uuid[i] = i < 2 ? 0x80 * !i : 0x10 * i + gpus[device];
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
  ENTER(0);
  CHECK_DEVICE(device);
  write_uuid(uuid, device);
  return OK;
}

int cudaGetDeviceProperties(char *properties, int device) {
  ENTER(0);
  CHECK_DEVICE(device);
  memset(properties, 0, 1000);
  strcpy(properties, "fake");
  write_uuid(properties + 256, device);
  return OK;
}

int cudaGetDeviceProperties_v2(char *properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  ENTER(0);
  *value = attribute == 75 ? 8 : 0;  // Compute capability 8.0, and no optional feature.
  return OK;
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  ENTER(0);
  *can = has_peer_access && device != peer;
  return OK;
}

int cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  if (!has_peer_access || peer == current) return NO_PEER_ACCESS;
  if (peer_enabled[current][peer]) return PEER_ALREADY_ENABLED;
  has_context[peer] = peer_enabled[current][peer] = 1;
  return OK;
}

// Memory.

static allocation *find(const void *pointer) {
  allocation *found = allocations;
  while (found && (size_t)((const char *)pointer - found->pointer) >= found->size) found = found->next;
  return found;
}

static allocation *map(size_t size, int device, int fd) {
  int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, fd < 0 ? anonymous : MAP_SHARED, fd, 0);
  char *pointer = device == HOST ? bytes : mmap(NULL, size, PROT_NONE, anonymous, -1, 0);
  if (bytes == MAP_FAILED || pointer == MAP_FAILED) abort();
  allocation *made = malloc(sizeof *made);
  *made = (allocation){pointer, bytes, size, device, fd, 0, device, allocations};
  return allocations = made;
}

static void unmap(allocation *gone) {
  allocation **link = &allocations;
  while (*link != gone) link = &(*link)->next;
  *link = gone->next;
  if (gone->pointer != gone->bytes) munmap(gone->pointer, gone->size);
  munmap(gone->bytes, gone->size);
  if (gone->fd >= 0) flock(gone->fd, LOCK_UN), close(gone->fd);
  free(gone);
}

int cudaMalloc(void **pointer, size_t size) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  if (size > (size_t)(capacity - used)) return OUT_OF_MEMORY;
  int fd = size % EXPORT_UNIT ? -1 : memfd_create("fake-cuda", MFD_CLOEXEC);
  if (fd >= 0 && ftruncate(fd, size)) abort();
  allocation *made = map(size, current, fd);
  memset(made->bytes, 0xAB, size < 65536 ? size : 65536);  // New memory is not zeroed.
  *pointer = made->pointer, used += size;
  return OK;
}

int cudaFree(void *pointer) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  if (!pointer) return OK;
  allocation *found = find(pointer);
  if (!found || found->pointer != pointer || found->imported || found->device == HOST)
    return violation("cudaFree was given", "what cudaMalloc did not return");
  if (found->fd >= 0 && flock(found->fd, LOCK_EX | LOCK_NB))
    violation("the exporter freed memory", "that is still open");
  used -= found->size;
  unmap(found);
  return OK;
}

int cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  *pointer = map(size, HOST, -1)->pointer;
  return OK;
}

int cudaFreeHost(void *pointer) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  allocation *found = find(pointer);
  if (!found || found->pointer != pointer || found->device != HOST)
    return violation("cudaFreeHost was given", "what cudaHostAlloc did not return");
  unmap(found);
  return OK;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
  ENTER(NEEDS_CONTEXT);
  *free = capacity - used, *total = capacity;
  return OK;
}

long fake_used(void) { LOCKED; return used; }

int fake_descriptors(void) {
  LOCKED;
  int count = 0;
  for (allocation *a = allocations; a; a = a->next) count += a->fd >= 0;
  return count;
}

int cudaPointerGetAttributes(pointer_attributes *attributes, void *pointer) {
  ENTER(NEEDS_CONTEXT);
  allocation *found = find(pointer);
  if (!found) *attributes = (pointer_attributes){0, -2, NULL, pointer};
  else if (found->device == HOST) *attributes = (pointer_attributes){1, 0, pointer, pointer};
  else *attributes = (pointer_attributes){2, found->opened_on, pointer, NULL};
  return OK;
}

int cuPointerGetAttribute(int *value, int attribute, void *pointer) {
  ENTER(0);
  allocation *found = find(pointer);
  if (!found || attribute != 9) return INVALID_VALUE;  // Only the device's ordinal is known.
  *value = found->device == HOST ? 0 : found->opened_on;
  return OK;
}

int cuMemGetAddressRange_v2(void **base, size_t *size, void *pointer) {
  ENTER(0);
  allocation *found = find(pointer);
  if (!has_context[current]) return INVALID_CONTEXT;
  if (!found) return INVALID_VALUE;
  *base = found->pointer, *size = found->size;
  return OK;
}

// CUDA IPC. A handle names a memfd through /proc, and an importer holds a shared lock on it.

int cudaIpcGetMemHandle(ipc_handle *handle, void *pointer) {
  ENTER(NEEDS_CONTEXT);
  allocation *found = find(pointer);
  struct stat file;
  if (!found || found->imported || found->device == HOST) return INVALID_VALUE;
  if (fstat(found->fd, &file)) return violation("an export shares its neighbours:", "use 2 MiB units");
  *handle = (ipc_handle){getpid(), found->fd, gpus[found->device], file.st_ino, {0x80, 0, 0xFF}};
  return OK;
}

int cuIpcOpenMemHandle_v2(void **pointer, ipc_handle handle, unsigned enable_peer_access) {
  ENTER(UNSAFE);
  char path[64];
  struct stat file;
  int device = 0;
  while (device < gpu_count && gpus[device] != handle.gpu) device++;
  sprintf(path, "/proc/%d/fd/%d", handle.pid, handle.fd);
  if (!has_context[current] || handle.pid == getpid()) return INVALID_CONTEXT;
  if (stat(path, &file) || (uint32_t)file.st_ino != handle.inode) return INVALID_CONTEXT;
  if (device != current && !(has_peer_access && enable_peer_access)) return NO_PEER_ACCESS;
  int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0) return INVALID_CONTEXT;
  flock(fd, LOCK_SH);
  allocation *made = map(file.st_size, device, fd);
  made->imported = 1, made->opened_on = current;
  if (device != current) peer_enabled[current][device] = 1;
  *pointer = made->pointer;
  return OK;
}

int cudaIpcOpenMemHandle(void **pointer, ipc_handle handle, unsigned flags) {
  has_context[current] = 1;
  return cuIpcOpenMemHandle_v2(pointer, handle, flags);
}

int cudaIpcCloseMemHandle(void *pointer) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  allocation *found = find(pointer);
  if (!found || !found->imported || found->pointer != pointer || found->opened_on != current)
    return violation("a handle was closed", "that this context does not have open");
  unmap(found);
  return OK;
}

// Streams. Work stays queued until something waits for it.

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// Where the bytes of one end of a copy really are. NULL if they overrun their allocation.
static char *real(char *pointer, const copy *c, const long *strides) {
  allocation *found = find(pointer);
  if (!found) return pointer;
  char *low = pointer, *high = pointer + c->width;
  for (int axis = 0; axis < c->rank; axis++)
    *(strides[axis] < 0 ? &low : &high) += strides[axis] * (c->shape[axis] - 1);
  if (low < found->pointer || high > found->pointer + found->size) return NULL;
  return found->bytes + (pointer - found->pointer);
}

static void move(const copy *c, int axis, char *to, char *from) {
  if (axis == c->rank) memmove(to, from, c->width);
  else for (long i = 0; i < c->shape[axis]; i++)
    move(c, axis + 1, to + i * c->to_strides[axis], from + i * c->from_strides[axis]);
}

static void perform(const operation *work) {
  const copy *c = &work->copy;
  char *to = real(c->to, c, c->to_strides), *from = real(c->from, c, c->from_strides);
  int freed = (work->to_is_known && !find(c->to)) || (work->from_is_known && !find(c->from));
  if (freed || !to || (!from && work->kind == COPY)) violation("memory was freed", "under queued work");
  else if (work->kind == FILL) memset(to, work->value, c->width);
  else move(c, 0, to, from);
}

// Run a stream up to a position, but no work that was queued after `latest`. Says if it got there.
static int run(stream *s, long position, double latest) {
  while (s->done < position) {
    operation *work = s->first;
    if (work->kind == WAIT ? !run(work->other, work->position, latest) : work->queued_at > latest) return 0;
    if (work->kind != WAIT) perform(work);
    s->first = work->next, s->done++;
    free(work);
  }
  return 1;
}

static void append(stream *s, operation work) {
  operation *queued = malloc(sizeof work);
  *queued = work, queued->queued_at = now();
  *(s->first ? &s->last->next : &s->first) = queued;
  s->last = queued, s->queued++;
}

static void follow(stream *s, stream *other, long position) {
  if (other->done < position) append(s, (operation){WAIT, .other = other, .position = position});
}

// The handles 0, 1 and 2 name the current device's default stream.
static stream *named(stream *handle) { return (uintptr_t)handle <= 2 ? legacy + current : handle; }
static int is_legacy(const stream *s) { return s == legacy + s->device; }

// Before anything is put on a stream. The legacy stream and blocking streams wait for each other.
static int use(stream *s) {
  if (s->destroyed) return violation("a stream was used", "after it was destroyed");
  if (s->blocking && !s->capturing) follow(s, legacy + s->device, legacy[s->device].queued);
  for (stream *other = streams; other && is_legacy(s); other = other->next) {
    if (!other->blocking || other->device != s->device) continue;
    if (other->capturing) return other->invalidated = 1, CAPTURE_IMPLICIT;
    follow(s, other, other->queued);
  }
  return OK;
}

static int enqueue(stream *s, operation work) {
  copy *c = &work.copy;
  allocation *to = find(c->to), *from = find(c->from);
  long bytes = c->width;
  for (int axis = 0; axis < c->rank; axis++) bytes *= c->shape[axis];
  TRY(use(s));
  if (!bytes || s->capturing) return OK;  // Captured work goes into the graph, and does not run.
  if (!real(c->to, c, c->to_strides) || (from && !real(c->from, c, c->from_strides)))
    return violation("a copy", "overruns its allocation");
  work.to_is_known = !!to, work.from_is_known = !!from;
  if (work.kind == COPY) {
    int a = to ? to->device : HOST, b = from ? from->device : HOST;
    if (a == HOST && b == HOST) return violation("a copy", "has neither end on a GPU");
    int direct = a != HOST && b != HOST && (a == b || peer_enabled[a][b] || peer_enabled[b][a]);
    counter(direct ? "bytes between GPUs" : "bytes through the host")->count += bytes;
  }
  append(s, work);
  return OK;
}

static int drain(stream *s) {
  TRY(use(s));
  if (s->capturing) return s->invalidated = 1, CAPTURE_UNSUPPORTED;
  run(s, s->queued, now());
  return OK;
}

static int new_stream(stream **made, unsigned non_blocking) {
  *made = malloc(sizeof **made);
  **made = (stream){current, !non_blocking, .next = streams};
  streams = *made;
  return OK;
}

int cudaStreamCreate(stream **s) { ENTER(NEEDS_CONTEXT); return new_stream(s, 0); }
int cudaStreamCreateWithFlags(stream **s, unsigned flags) { ENTER(NEEDS_CONTEXT); return new_stream(s, flags); }
int cudaStreamCreateWithPriority(stream **s, unsigned flags, int priority) { return cudaStreamCreateWithFlags(s, flags); }
int cudaStreamDestroy(stream *s) { ENTER(NEEDS_CONTEXT); s->destroyed = 1; return OK; }
int cudaStreamGetFlags(stream *s, unsigned *flags) { ENTER(NEEDS_CONTEXT); s = named(s); *flags = !s->blocking && !is_legacy(s); return OK; }
int cudaStreamSynchronize(stream *s) { ENTER(NEEDS_CONTEXT | UNSAFE); return drain(named(s)); }

int cudaDeviceSynchronize(void) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  for (stream *s = streams; s; s = s->next)
    if (s->device == current && s->capturing) return drain(s);
    else if (s->device == current) run(s, s->queued, now());
  return drain(legacy + current);
}

int cudaMemcpyAsync(char *to, char *from, size_t size, int kind, stream *s) {
  ENTER(NEEDS_CONTEXT);
  return enqueue(named(s), (operation){COPY, {to, from, size}});
}

int cudaMemcpy(char *to, char *from, size_t size, int kind) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  TRY(enqueue(named(NULL), (operation){COPY, {to, from, size}}));
  return drain(named(NULL));
}

int cudaMemcpy2DAsync(char *to, size_t to_pitch, char *from, size_t from_pitch, size_t width,
                      size_t height, int kind, stream *s) {
  ENTER(NEEDS_CONTEXT);
  if (width > to_pitch || width > from_pitch || (to_pitch | from_pitch) > INT32_MAX) return INVALID_PITCH;
  return enqueue(named(s), (operation){COPY, {to, from, width, 1, {height}, {to_pitch}, {from_pitch}}});
}

int cudaMemsetAsync(char *to, int value, size_t size, stream *s) {
  ENTER(NEEDS_CONTEXT);
  return enqueue(named(s), (operation){FILL, {to, NULL, size}, value});
}

int cuMemsetD8Async(char *to, int value, size_t size, stream *s) { return cudaMemsetAsync(to, value, size, s); }
int cudaMemset(char *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, NULL); }

// Events.

int cudaEventCreateWithFlags(event **made, unsigned flags) {
  ENTER(NEEDS_CONTEXT);
  *made = calloc(1, sizeof **made);
  (*made)->device = current;
  return OK;
}

int cudaEventDestroy(event *e) { ENTER(NEEDS_CONTEXT); e->destroyed = 1; return OK; }

int cudaEventRecord(event *e, stream *s) {
  ENTER(NEEDS_CONTEXT);
  s = named(s);
  if (e->destroyed || e->device != s->device) return violation("an event was recorded", "on another GPU, or dead");
  TRY(use(s));
  e->stream = s, e->position = s->queued, e->captured = s->capturing;
  return OK;
}

static int check_event(event *e) {
  if (e->destroyed) return violation("an event was used", "after it was destroyed");
  if (e->captured) return e->stream->invalidated = e->stream->capturing, CAPTURED_EVENT;
  return OK;
}

int cudaStreamWaitEvent(stream *s, event *e, unsigned flags) {
  ENTER(NEEDS_CONTEXT);
  s = named(s);
  TRY(check_event(e));
  TRY(use(s));
  if (s->capturing) return s->invalidated = 1, CAPTURE_UNSUPPORTED;  // The event is outside the graph.
  if (e->stream) follow(s, e->stream, e->position);
  return OK;
}

int cudaEventSynchronize(event *e) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  TRY(check_event(e));
  if (e->stream) run(e->stream, e->position, now());
  return OK;
}

int cudaEventQuery(event *e) {
  ENTER(NEEDS_CONTEXT | UNSAFE);
  TRY(check_event(e));
  return !e->stream || run(e->stream, e->position, now() - WORK_SECONDS) ? OK : NOT_READY;
}

// Graph capture.

int cuThreadExchangeStreamCaptureMode(int *mode) {
  ENTER(0);
  int before = thread_mode;
  thread_mode = *mode, *mode = before;
  return OK;
}

int cudaStreamBeginCapture(stream *s, int mode) {
  ENTER(NEEDS_CONTEXT);
  if (is_legacy(s = named(s))) return CAPTURE_UNSUPPORTED;
  s->capturing = 1, s->invalidated = 0, s->mode = mode, s->capturer = pthread_self();
  return OK;
}

int cudaStreamEndCapture(stream *s, void **graph) {
  ENTER(NEEDS_CONTEXT);
  s->capturing = 0, *graph = NULL;
  return s->invalidated ? CAPTURE_INVALIDATED : OK;
}

int cudaStreamIsCapturing(stream *s, int *state) {
  ENTER(NEEDS_CONTEXT);
  if ((s = named(s))->destroyed) return violation("a stream was asked about", "after it was destroyed");
  for (stream *other = streams; other && is_legacy(s); other = other->next)
    if (other->capturing && other->blocking && other->device == s->device) return CAPTURE_IMPLICIT;
  *state = s->capturing ? 1 + s->invalidated : 0;
  return OK;
}

int cuStreamIsCapturing(stream *s, int *state) { return cudaStreamIsCapturing(s, state); }

// Kernels. NVRTC really compiles them, but the only one that runs here is CuPy's copy between two
// arrays of one dtype. A function's handle is the size of that dtype, or 1 << 16 for any other.

typedef struct { char *data; long size, shape_then_strides[]; } cupy_array;

int cuModuleLoadData(void **module, const void *image) { ENTER(UNSAFE); *module = legacy; return OK; }
int cuModuleUnload(void *module) { return OK; }

int cuModuleGetFunction(long *function, void *module, const char *name) {
  ENTER(0);
  char kind[16], other[16];
  int bits, other_bits;
  int read = sscanf(name, "cupy_copy__%15[a-z]%d_%15[a-z]%d", kind, &bits, other, &other_bits);
  *function = read == 4 && !strcmp(kind, other) && bits == other_bits ? bits / 8 : 1 << 16;
  return OK;
}

int cuLaunchKernel(long function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, stream *s, cupy_array **arguments, void **extra) {
  ENTER(0);
  if (function == 1 << 16) return NOT_SUPPORTED;
  cupy_array *from = arguments[0], *to = arguments[1];
  copy c = {to->data, from->data, function};
  // The rank is not among the arguments. CuPy has dropped the axes of length 1, so the shape ends
  // where its product reaches the size.
  for (long count = 1; count < to->size; c.rank++) count *= c.shape[c.rank] = to->shape_then_strides[c.rank];
  memcpy(c.to_strides, to->shape_then_strides + c.rank, c.rank * sizeof(long));
  memcpy(c.from_strides, from->shape_then_strides + c.rank, c.rank * sizeof(long));
  allocation *ends[] = {find(c.to), find(c.from)};
  for (int i = 0; i < 2; i++)
    if (!ends[i] || ends[i]->opened_on != current || named(s)->device != current)
      return violation("a kernel", "ran on the wrong GPU");
  return enqueue(named(s), (operation){COPY, c});
}
