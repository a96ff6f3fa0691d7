// A stand-in for NVIDIA's driver and libraries. Host memory serves as device memory, and all work runs at
// once. A call that breaks a rule of cuda.h ends the process, so that no caller can swallow the error. It
// shows which calls are made. It says nothing of timing, or of what real hardware does.
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint32_t u32;
typedef uint64_t u64;

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_FOUND = 500 };

enum { MOST_CARDS = 8 };

#define CARD_BYTES (4ull << 30)

// What the variables STAND_IN_CARDS, STAND_IN_PEERS and STAND_IN_WSL describe.
typedef struct {
  int cards;
  int capability[MOST_CARDS];  // such as 86 for 8.6
  bool peers, wsl;
} Machine;

extern Machine stand_in;

// Any handle. One that is destroyed stays allocated, so that a later use is noticed.
typedef enum { DESTROYED, CONTEXT, GREEN, STREAM, EVENT, MODULE, FUNCTION, ALLOCATION, LIBRARY } Kind;

typedef struct {
  Kind kind;
  int card;
  u64 detail;
} Object;

#define RULE(kept, rule)                                            \
  do {                                                              \
    if (!(kept)) {                                                  \
      fprintf(stderr, "stand-in driver: %s: %s\n", __func__, rule); \
      abort();                                                      \
    }                                                               \
  } while (0)

Object* stand_in_make(Kind kind, int card, u64 detail);
// The card of a live handle.
int stand_in_card_of(const Object* object, Kind kind);
// Checks that the driver is initialised and not locked.
void stand_in_enter(void);
// The card of the calling thread's context, which it must have.
int stand_in_current(void);
// The same, for a call that puts work on a stream of that context.
int stand_in_enqueue(const Object* stream);
bool stand_in_is_active(int card);
bool stand_in_is_locked(void);
// The device memory that this process has, with its context's.
u64 stand_in_used(int card);

typedef enum { BY_COPY, BY_KERNEL } Access;

// Checks that a card may touch a range, and returns where the bytes are.
void* stand_in_reach(int card, Access access, u64 address, u64 bytes);
