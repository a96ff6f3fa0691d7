// NVML. It lists a neighbour on every card, and this process where it has memory. With STAND_IN_CONTAINER it
// knows this process by another number, as it may from inside a container.
#include "driver.h"

#include <unistd.h>

enum { NVML_NOT_FOUND = 6, NVML_INSUFFICIENT_SIZE = 7 };

static int users;

typedef struct {
  u32 pid;
  u64 bytes;
  u32 instances[2];
} Process;

static void enter(void) {
  RULE(!stand_in_is_locked(), "NVML is locked along with CUDA, and would wait for ever");
  RULE(users > 0, "a call before nvmlInit");
}

int nvmlInit_v2(void) {
  users++;
  enter();
  return OK;
}

int nvmlShutdown(void) {
  enter();
  users--;
  return OK;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, int** gpu) {
  enter();
  *gpu = malloc(sizeof **gpu);
  return sscanf(uuid, "GPU-abababab-abab-abab-abab-ababababab%2d", *gpu) == 1 ? OK : NVML_NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int* gpu, u32* count, Process* processes) {
  enter();
  Process all[] = {{getppid(), 2ull << 30},
                   {getpid() + (getenv("STAND_IN_CONTAINER") != NULL), stand_in_used(*gpu)}};
  u32 room = *count;
  *count = all[1].bytes ? 2 : 1;
  if (room < *count) return NVML_INSUFFICIENT_SIZE;
  memcpy(processes, all, *count * sizeof *all);
  return OK;
}
