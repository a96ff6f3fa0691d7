// Modules and launches. No PTX is run: two kernels of builtin.cu are imitated, and no other can be launched.
#include "driver.h"

enum { OTHER, COPY_MANY, FINGERPRINT };

typedef struct {
  u64 from, to, bytes, group;
} Piece;

int cuModuleLoadDataEx(Object** module, const char* ptx, u32 count, int* options, void** values) {
  enum { NO_BINARY_FOR_GPU = 209 };

  int card = stand_in_current();
  const char* target = strstr(ptx, ".target sm_");
  if (!target || atoi(target + strlen(".target sm_")) > stand_in.capability[card]) return NO_BINARY_FOR_GPU;
  *module = stand_in_make(MODULE, card, (u64)strdup(ptx));
  return OK;
}

int cuModuleUnload(Object* module) {
  RULE(stand_in_card_of(module, MODULE) == stand_in_current(), "a module of another context");
  free((void*)module->detail);
  module->kind = DESTROYED;
  return OK;
}

int cuModuleGetFunction(Object** function, Object* module, const char* name) {
  char entry[256];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  int card = stand_in_card_of(module, MODULE);
  if (!strstr((char*)module->detail, entry)) return NOT_FOUND;
  u64 which = !strcmp(name, "copy_many") ? COPY_MANY : !strcmp(name, "fingerprint") ? FINGERPRINT : OTHER;
  *function = stand_in_make(FUNCTION, card, which);
  return OK;
}

int cuFuncGetAttribute(int* value, int attribute, Object* function) {
  enum { MOST_THREADS = 0 };

  stand_in_card_of(function, FUNCTION);
  *value = attribute == MOST_THREADS ? 1024 : 0;
  return OK;
}

int cuFuncSetAttribute(Object* function, int attribute, int value) {
  stand_in_card_of(function, FUNCTION);
  return OK;
}

// The sum that src/backend/fingerprint.rs defines.
static void fingerprint(Piece* piece, const char* bytes) {
  u64 sums[2] = {0, 0};
  for (u64 at = 0, position = piece->to; at < piece->bytes; at += 16, position++) {
    u32 word[4] = {0}, low = position, high = position >> 32;
    if (piece->bytes - at >= 16)
      memcpy(word, bytes + at, 16);
    else
      memcpy(word, bytes + at, piece->bytes - at);
    u32 a = word[0], b = word[1], c = word[2], d = word[3];
    for (int round = 0; round < 7; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
      u64 p = (u64)a * 0xD2511F53, q = (u64)c * 0xCD9E8D57;
      a = (q >> 32) ^ b ^ low, b = q, c = (p >> 32) ^ d ^ high, d = p;
    }
    sums[0] += a | (u64)b << 32, sums[1] += c | (u64)d << 32;
  }
  piece->from = sums[0], piece->to = sums[1];
}

int cuLaunchKernel(Object* function, u32 blocks, u32 grid_y, u32 grid_z, u32 threads, u32 block_y,
                   u32 block_z, u32 shared_bytes, Object* stream, u64** parameters, void** extra) {
  enum { NOT_SUPPORTED = 801 };

  int card = stand_in_enqueue(stream);
  RULE(stand_in_card_of(function, FUNCTION) == card, "a kernel of another context");
  RULE(blocks && threads && threads * block_y * block_z <= 1024, "an empty grid, or too large a block");
  if (function->detail == OTHER) return NOT_SUPPORTED;
  Piece* table = stand_in_reach(card, BY_KERNEL, *parameters[0], blocks * sizeof(Piece));
  for (Piece* piece = table; piece < table + blocks; piece++) {
    const char* from = stand_in_reach(card, BY_KERNEL, piece->from, piece->bytes);
    if (function->detail == FINGERPRINT)
      fingerprint(piece, from);
    else
      memcpy(stand_in_reach(card, BY_KERNEL, piece->to, piece->bytes), from, piece->bytes);
  }
  return OK;
}
