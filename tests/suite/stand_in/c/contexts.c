// Devices, contexts, streams and events. VERSION is what cuDriverGetVersion gives.
#include "driver.h"

Machine stand_in;
static bool initialised;
static Object primaries[MOST_CARDS];
static _Atomic int references[MOST_CARDS];
static __thread Object* stack[16];
static __thread int top;

__attribute__((constructor)) static void read_machine(void) {
  for (char* rest = getenv("STAND_IN_CARDS"); *rest; stand_in.cards++) {
    stand_in.capability[stand_in.cards] = strtol(rest, &rest, 10);
    primaries[stand_in.cards] = (Object){CONTEXT, stand_in.cards, 0};
  }
  stand_in.peers = getenv("STAND_IN_PEERS");
  stand_in.wsl = getenv("STAND_IN_WSL");
}

Object* stand_in_make(Kind kind, int card, u64 detail) {
  Object* object = malloc(sizeof *object);
  *object = (Object){kind, card, detail};
  return object;
}

int stand_in_card_of(const Object* object, Kind kind) {
  stand_in_enter();
  RULE(object && object->kind == kind, "a handle that is destroyed, or of another kind");
  return object->card;
}

void stand_in_enter(void) {
  RULE(initialised, "a call before cuInit");
  RULE(!stand_in_is_locked(), "a call while the process is locked, which would wait for ever");
}

bool stand_in_is_active(int card) { return references[card] > 0; }

int stand_in_current(void) {
  stand_in_enter();
  RULE(stack[top] && stand_in_is_active(stack[top]->card), "no context is current");
  return stack[top]->card;
}

int stand_in_enqueue(const Object* stream) {
  int card = stand_in_current();
  RULE(!stream || stand_in_card_of(stream, STREAM) == card, "a stream of another context");
  return card;
}

static int destroy(Object* object, Kind kind) {
  stand_in_card_of(object, kind);
  object->kind = DESTROYED;
  return OK;
}

static int multiprocessors(int card) {
  return stand_in.capability[card] >= 90 ? 132 : stand_in.capability[card] >= 80 ? 108 : 80;
}

int cuInit(u32 flags) {
  RULE(flags == 0, "the flags must be 0");
  initialised = true;
  return stand_in.cards ? OK : NO_DEVICE;
}

int cuDriverGetVersion(int* version) {
  *version = VERSION;
  return OK;
}

int cuDeviceGetCount(int* count) {
  stand_in_enter();
  *count = stand_in.cards;
  return OK;
}

int cuDeviceGet(int* card, int ordinal) {
  *card = ordinal;
  return ordinal < stand_in.cards ? OK : INVALID_DEVICE;
}

int cuDeviceGetName(char* name, int room, int card) {
  snprintf(name, room, "Stand-in %d", card);
  return OK;
}

int cuDeviceGetUuid_v2(char* uuid, int card) {
  memset(uuid, 0xab, 15);
  uuid[15] = card;
  return OK;
}

int cuDeviceTotalMem_v2(u64* bytes, int card) {
  *bytes = CARD_BYTES;
  return OK;
}

int cuDeviceCanAccessPeer(int* can, int card, int peer) {
  *can = stand_in.peers && card != peer;
  return OK;
}

int cuDeviceGetAttribute(int* value, int attribute, int card) {
  stand_in_enter();
  const int known[][2] = {
      {16, multiprocessors(card)},
      {36, 1000000},                         // the memory's clock
      {37, 4096},                            // its bus width
      {75, stand_in.capability[card] / 10},  // major
      {76, stand_in.capability[card] % 10},  // minor
      {91, !stand_in.wsl},                   // can use a host pointer for registered memory
      {97, 48 << 10},                        // shared memory for a block
      {102, 1},                              // virtual memory management
  };
  for (size_t at = 0; at < sizeof known / sizeof *known; at++) {
    if (known[at][0] == attribute) {
      *value = known[at][1];
      return OK;
    }
  }
  return INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(Object** context, int card) {
  stand_in_enter();
  references[card]++;
  *context = &primaries[card];
  return OK;
}

int cuDevicePrimaryCtxRelease_v2(int card) {
  stand_in_enter();
  RULE(references[card]-- > 0, "a context that was not retained");
  return OK;
}

int cuDevicePrimaryCtxGetState(int card, u32* flags, int* active) {
  stand_in_enter();
  *flags = 0;
  *active = stand_in_is_active(card);
  return OK;
}

int cuCtxGetCurrent(Object** context) {
  *context = stack[top];
  return OK;
}

int cuCtxSetCurrent(Object* context) {
  stack[top] = context;
  return OK;
}

int cuCtxPushCurrent_v2(Object* context) {
  stand_in_card_of(context, CONTEXT);
  stack[++top] = context;
  return OK;
}

int cuCtxPopCurrent_v2(Object** context) {
  RULE(top > 0, "no context was pushed");
  *context = stack[top--];
  return OK;
}

int cuCtxSynchronize(void) {
  stand_in_current();
  return OK;
}

int cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  stand_in_current();
  *least = 0;
  *greatest = -5;
  return OK;
}

int cuStreamCreateWithPriority(Object** stream, u32 flags, int priority) {
  *stream = stand_in_make(STREAM, stand_in_current(), 0);
  return OK;
}

int cuStreamDestroy_v2(Object* stream) { return destroy(stream, STREAM); }

int cuStreamQuery(Object* stream) {
  if (stream)
    stand_in_card_of(stream, STREAM);
  else
    stand_in_current();
  return OK;
}

int cuStreamSynchronize(Object* stream) { return cuStreamQuery(stream); }

// The event may be another card's.
int cuStreamWaitEvent(Object* stream, Object* event, u32 flags) {
  stand_in_enqueue(stream);
  stand_in_card_of(event, EVENT);
  return OK;
}

enum { UNTIMED = 2, RECORDED = 1 << 16 };

int cuEventCreate(Object** event, u32 flags) {
  *event = stand_in_make(EVENT, stand_in_current(), flags);
  return OK;
}

int cuEventDestroy_v2(Object* event) { return destroy(event, EVENT); }

int cuEventQuery(Object* event) {
  stand_in_card_of(event, EVENT);
  return OK;
}

int cuEventSynchronize(Object* event) { return cuEventQuery(event); }

int cuEventRecord(Object* event, Object* stream) {
  RULE(stand_in_card_of(event, EVENT) == stand_in_enqueue(stream), "an event and a stream of two contexts");
  event->detail |= RECORDED;
  return OK;
}

int cuEventElapsedTime(float* milliseconds, Object* start, Object* end) {
  RULE(stand_in_card_of(start, EVENT) == stand_in_card_of(end, EVENT), "events of two contexts");
  RULE(!((start->detail | end->detail) & UNTIMED), "an event that was made without timing");
  RULE(start->detail & end->detail & RECORDED, "an event that was never recorded");
  *milliseconds = 1;
  return OK;
}

#if VERSION >= 12040
// CUdevResource, of the kind that counts multiprocessors.
typedef struct {
  u32 kind, internal[23], count, rest[11];
} Resource;

int cuDeviceGetDevResource(int card, Resource* all, int kind) {
  stand_in_enter();
  *all = (Resource){.kind = kind, .internal = {card}, .count = multiprocessors(card)};
  return OK;
}

int cuDevSmResourceSplitByCount(Resource* groups, u32* count, const Resource* all, Resource* rest, u32 flags,
                                u32 size) {
  RULE(size <= all->count, "a group that is larger than the card");
  int major = stand_in.capability[all->internal[0]] / 10;
  u32 least = major >= 9 ? 8 : major == 8 ? 4 : 2, alignment = major >= 9 ? 8 : 2;
  size = size < least ? least : (size + alignment - 1) / alignment * alignment;
  // Clusters keep some multiprocessors out of every group.
  u32 most = (major >= 9 ? all->count - 12 : all->count) / size;
  if (*count > most) *count = most;
  for (u32 at = 0; at < *count; at++) {
    groups[at] = *all;
    groups[at].count = size;
  }
  *rest = *all;
  rest->count -= *count * size;
  return OK;
}

int cuDevResourceGenerateDesc(u64* description, Resource* resources, u32 count) {
  RULE(count == 1 || (count > 1 && VERSION >= 12050), "a number of resources that this driver does not take");
  *description = resources->internal[0] + 1;
  return OK;
}

int cuGreenCtxCreate(Object** green, u64 description, int card, u32 flags) {
  RULE(description == card + 1u && flags == 1, "another card's resources, or no CU_GREEN_CTX_DEFAULT_STREAM");
  *green = stand_in_make(GREEN, card, 0);
  return OK;
}

int cuGreenCtxDestroy(Object* green) { return destroy(green, GREEN); }
#endif

#if VERSION >= 12050
int cuGreenCtxStreamCreate(Object** stream, Object* green, u32 flags, int priority) {
  RULE(flags == 1, "the stream must be CU_STREAM_NON_BLOCKING");
  *stream = stand_in_make(STREAM, stand_in_card_of(green, GREEN), 0);
  return OK;
}
#endif
