// Device memory, pinned memory, who may reach them, and copies.
#include "driver.h"

#include <search.h>
#include <sys/mman.h>

#define GRANULE (2ull << 20)
#define CONTEXT_BYTES (600ull << 20)
// Tells the device's pointer to registered memory from the host's, where they differ.
#define ALIAS (1ull << 60)

typedef enum { RESERVED, MAPPED, PLAIN, REGISTERED, HOST_ALLOCATED } Use;

typedef struct {
  u64 start, bytes;
  Use use;
  int card;
  u32 granted;  // a bit for each card
  struct Allocation* allocation;
} Range;

// Physical memory. It lasts while it has a handle or a mapping.
typedef struct Allocation {
  Object object;  // its detail is the size
  int references;
} Allocation;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *reservations, *ranges;
static _Atomic u64 used[MOST_CARDS];
// For each card, the contexts that cuCtxEnablePeerAccess has let in.
static u32 context_grants[MOST_CARDS];

static void unlock(int* unused) { pthread_mutex_unlock(&mutex); }

#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)

// Ranges that overlap are equal.
static int compare(const void* left, const void* right) {
  const Range *a = left, *b = right;
  return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static Range* find(void** tree, u64 start, u64 bytes) {
  Range** found = tfind(&(Range){.start = start, .bytes = bytes}, tree, compare);
  return found ? *found : NULL;
}

static void add(void** tree, Range range) {
  RULE(!find(tree, range.start, range.bytes), "a range that is already mapped or registered");
  tsearch(memcpy(malloc(sizeof range), &range, sizeof range), tree, compare);
}

static Range take(void** tree, u64 start, Use use) {
  Range* found = find(tree, start, 1);
  RULE(found && found->start == start && found->use == use,
       "an address that is not the start of such a range");
  Range range = *found;
  tdelete(found, tree, compare);
  free(found);
  return range;
}

static void* map(u64 at, u64 bytes, int protection, int flags) {
  return mmap((void*)at, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

static bool is_granted(const Range* range, int card) {
  return (range->granted | (range->use == PLAIN ? context_grants[range->card] : 0)) >> card & 1;
}

u64 stand_in_used(int card) { return used[card] + (stand_in_is_active(card) ? CONTEXT_BYTES : 0); }

void* stand_in_reach(int card, Access access, u64 address, u64 bytes) {
  LOCKED;
  // CUDA would copy pageable memory too, but ctxpool means never to ask for that.
  u64 start = address & ~ALIAS;
  for (u64 at = start; at < start + bytes;) {
    Range* range = find(&ranges, at, 1);
    RULE(range, "memory that is neither mapped nor pinned");
    RULE(is_granted(range, card), "memory that this card was not granted");
    bool needs_alias = stand_in.wsl && access == BY_KERNEL && range->use == REGISTERED;
    RULE(!needs_alias || address & ALIAS, "a kernel uses the host's pointer to registered memory");
    at = range->start + range->bytes;
    RULE(!(address & ALIAS) || at >= start + bytes, "an alias is used past the end of its range");
  }
  return (void*)start;
}

int cuMemGetInfo_v2(u64* available, u64* total) {
  *available = CARD_BYTES - stand_in_used(stand_in_current());
  *total = CARD_BYTES;
  return OK;
}

int cuMemAddressReserve(u64* address, u64 bytes, u64 alignment, u64 hint, u64 flags) {
  stand_in_enter();
  RULE(bytes && (bytes | hint | alignment) % GRANULE == 0 && flags == 0,
       "a range that is not whole granules");
  u64 start = (u64)map(hint, bytes + GRANULE * (hint == 0), PROT_NONE, 0);
  if (hint && start != hint && start != (u64)MAP_FAILED) {
    munmap((void*)start, bytes);
    return cuMemAddressReserve(address, bytes, alignment, 0, flags);
  }
  if (start == (u64)MAP_FAILED) return OUT_OF_MEMORY;
  LOCKED;
  *address = (start + GRANULE - 1) / GRANULE * GRANULE;
  add(&reservations, (Range){*address, bytes, RESERVED});
  return OK;
}

int cuMemAddressFree(u64 address, u64 bytes) {
  stand_in_enter();
  LOCKED;
  RULE(take(&reservations, address, RESERVED).bytes == bytes, "part of a reservation");
  RULE(!find(&ranges, address, bytes), "a reservation in which something is still mapped");
  return munmap((void*)address, bytes);
}

typedef struct {
  int kind, card;
} Location;

typedef struct {
  int kind, handle_kinds;
  Location location;
} Properties;

int cuMemCreate(Allocation** handle, u64 bytes, const Properties* properties, u64 flags) {
  stand_in_enter();
  int card = properties->location.card;
  RULE(bytes && bytes % GRANULE == 0, "a size that is not whole granules");
  RULE(properties->kind == 1 && properties->location.kind == 1 && flags == 0,
       "memory that is not a device's");
  LOCKED;
  if (stand_in_used(card) + bytes > CARD_BYTES) return OUT_OF_MEMORY;
  used[card] += bytes;
  *handle = malloc(sizeof **handle);
  **handle = (Allocation){{ALLOCATION, card, bytes}, 1};
  return OK;
}

static void release(Allocation* allocation) {
  int card = stand_in_card_of(&allocation->object, ALLOCATION);
  if (--allocation->references == 0) {
    used[card] -= allocation->object.detail;
    allocation->object.kind = DESTROYED;
  }
}

int cuMemRelease(Allocation* handle) {
  LOCKED;
  release(handle);
  return OK;
}

int cuMemRetainAllocationHandle(Allocation** handle, u64 address) {
  LOCKED;
  Range* range = find(&ranges, address, 1);
  RULE(range && range->use == MAPPED, "an address that is not mapped");
  *handle = range->allocation;
  range->allocation->references++;
  return OK;
}

int cuMemMap(u64 address, u64 bytes, u64 offset, Allocation* handle, u64 flags) {
  int card = stand_in_card_of(&handle->object, ALLOCATION);
  RULE(address % GRANULE == 0 && offset == 0 && bytes == handle->object.detail, "part of an allocation");
  LOCKED;
  Range* reserved = find(&reservations, address, 1);
  RULE(reserved && address + bytes <= reserved->start + reserved->bytes, "addresses that are not reserved");
  add(&ranges, (Range){address, bytes, MAPPED, card, 0, handle});
  handle->references++;
  // New memory is not zeroed.
  memset(map(address, bytes, PROT_READ | PROT_WRITE, MAP_FIXED), 0xa5, 4096);
  return OK;
}

int cuMemUnmap(u64 address, u64 bytes) {
  LOCKED;
  Range range = take(&ranges, address, MAPPED);
  RULE(range.bytes == bytes, "part of a mapping");
  release(range.allocation);
  map(address, bytes, PROT_NONE, MAP_FIXED);
  return OK;
}

typedef struct {
  Location location;
  int protection;
} Grant;

int cuMemSetAccess(u64 address, u64 bytes, const Grant* grants, u64 count) {
  stand_in_enter();
  LOCKED;
  Range* range = find(&ranges, address, 1);
  RULE(range && range->use == MAPPED && range->start == address && range->bytes == bytes,
       "not a whole mapping");
  for (const Grant* grant = grants; grant < grants + count; grant++) {
    int card = grant->location.card;
    RULE(card == range->card || stand_in.peers, "a grant to a card that has no path");
    range->granted = (range->granted & ~(1u << card)) | (u32)(grant->protection != 0) << card;
  }
  return OK;
}

int cuCtxEnablePeerAccess(Object* peer, u32 flags) {
  RULE(stand_in.peers, "a grant to a card that has no path");
  LOCKED;
  context_grants[stand_in_card_of(peer, CONTEXT)] |= 1u << stand_in_current();
  return OK;
}

static int allocate(u64* address, u64 bytes, Use use) {
  int card = stand_in_current();
  LOCKED;
  if (use == PLAIN && stand_in_used(card) + bytes > CARD_BYTES) return OUT_OF_MEMORY;
  if (use == PLAIN) used[card] += bytes;
  *address = (u64)map(0, bytes, PROT_READ | PROT_WRITE, 0);
  add(&ranges, (Range){*address, bytes, use, card, use == PLAIN ? 1u << card : ~0u});
  return OK;
}

static int deallocate(u64 address, Use use) {
  stand_in_current();
  LOCKED;
  Range range = take(&ranges, address, use);
  if (use == PLAIN) used[range.card] -= range.bytes;
  return munmap((void*)address, range.bytes);
}

int cuMemAlloc_v2(u64* address, u64 bytes) { return allocate(address, bytes, PLAIN); }

int cuMemFree_v2(u64 address) { return address ? deallocate(address, PLAIN) : OK; }

int cuMemHostAlloc(u64* address, u64 bytes, u32 flags) { return allocate(address, bytes, HOST_ALLOCATED); }

int cuMemFreeHost(u64 address) { return deallocate(address, HOST_ALLOCATED); }

int cuMemHostRegister_v2(u64 address, u64 bytes, u32 flags) {
  enum { PORTABLE = 1 };

  int card = stand_in_current();
  LOCKED;
  add(&ranges, (Range){address, bytes, REGISTERED, card, flags & PORTABLE ? ~0u : 1u << card});
  return OK;
}

int cuMemHostUnregister(u64 address) {
  stand_in_current();
  LOCKED;
  take(&ranges, address, REGISTERED);
  return OK;
}

static int device_pointer(u64* pointer, u64 address) {
  int card = stand_in_current();
  LOCKED;
  Range* range = find(&ranges, address, 1);
  if (!range || !is_granted(range, card)) return INVALID_VALUE;
  *pointer = address | (stand_in.wsl && range->use == REGISTERED ? ALIAS : 0);
  return OK;
}

int cuMemHostGetDevicePointer_v2(u64* pointer, u64 address, u32 flags) {
  RULE(flags == 0, "the flags must be 0");
  return device_pointer(pointer, address);
}

int cuPointerGetAttribute(u64* value, int attribute, u64 address) {
  enum { DEVICE_POINTER = 3 };

  return attribute == DEVICE_POINTER ? device_pointer(value, address) : INVALID_VALUE;
}

int cuMemcpyAsync(u64 to, u64 from, u64 bytes, Object* stream) {
  int card = stand_in_enqueue(stream);
  RULE(to + bytes <= from || from + bytes <= to, "ranges that overlap");
  memcpy(stand_in_reach(card, BY_COPY, to, bytes), stand_in_reach(card, BY_COPY, from, bytes), bytes);
  return OK;
}

// CUDA_MEMCPY2D.
typedef struct {
  struct {
    u64 x, y;
    u32 kind;
    u64 host, device, array, pitch;
  } from, to;

  u64 width, height;
} Rows;

int cuMemcpy2DAsync_v2(const Rows* rows, Object* stream) {
  enum { UNIFIED = 4 };

  RULE(rows->from.kind == UNIFIED && rows->to.kind == UNIFIED, "addresses that are not unified");
  RULE(rows->from.pitch >= rows->width && rows->to.pitch >= rows->width, "a pitch that is less than a row");
  for (u64 row = 0; row < rows->height; row++) {
    u64 to = rows->to.device + row * rows->to.pitch, from = rows->from.device + row * rows->from.pitch;
    cuMemcpyAsync(to, from, rows->width, stream);
  }
  return OK;
}

int cuMemsetD8Async(u64 address, unsigned char value, u64 bytes, Object* stream) {
  memset(stand_in_reach(stand_in_enqueue(stream), BY_KERNEL, address, bytes), value, bytes);
  return OK;
}
