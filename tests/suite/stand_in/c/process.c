// The driver's checkpoint of a process.
#include "driver.h"

#include <unistd.h>

static _Atomic enum { RUNNING, LOCKED, CHECKPOINTED } state;

bool stand_in_is_locked(void) { return state != RUNNING; }

#if VERSION >= 12080
static int step(int pid, unsigned from, unsigned to) {
  RULE(pid == getpid() && state == from, "a step of a process's checkpoint, out of order");
  state = to;
  return OK;
}

int cuCheckpointProcessGetState(int pid, int* now) {
  *now = state;
  return OK;
}

int cuCheckpointProcessLock(int pid, void* arguments) { return step(pid, RUNNING, LOCKED); }

int cuCheckpointProcessRestore(int pid, void* arguments) { return step(pid, CHECKPOINTED, LOCKED); }

int cuCheckpointProcessUnlock(int pid, void* arguments) { return step(pid, LOCKED, RUNNING); }

// From here on nvidia-smi gives the listing that the test has left for this moment, if any.
int cuCheckpointProcessCheckpoint(int pid, void* arguments) {
  rename("listing-once-released", "listing");
  return step(pid, LOCKED, CHECKPOINTED);
}
#endif
