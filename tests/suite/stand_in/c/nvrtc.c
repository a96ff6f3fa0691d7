// NVRTC of CUDA release MAJOR. Like NVIDIA's, it asks the loader for its builtins by their bare name, and
// needs to find the header that a source includes. Its output is an empty kernel with the name of the
// source's file.
#include "driver.h"

#include <dlfcn.h>
#include <unistd.h>

enum { COMPILATION = 6, BUILTIN_OPERATION_FAILURE = 7 };

static const int ALL_ARCHITECTURES[] = {60, 70, 75, 80, 90};
#define DROPPED (MAJOR >= 13 ? 2 : 0)

typedef struct {
  char name[64], header[64], log[256], ptx[256];
} Program;

int nvrtcVersion(int* major, int* minor) {
  *major = MAJOR;
  *minor = 1;
  return OK;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = 5 - DROPPED;
  return OK;
}

int nvrtcGetSupportedArchs(int* all) {
  memcpy(all, ALL_ARCHITECTURES + DROPPED, (5 - DROPPED) * sizeof *all);
  return OK;
}

int nvrtcCreateProgram(Program** program, const char* source, const char* file) {
  *program = calloc(1, sizeof **program);
  sscanf(file, "%63[^.]", (*program)->name);
  sscanf(source, "#include <%63[^>]", (*program)->header);
  return OK;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
  char path[4096], folder[4000];
  sprintf(path, "libnvrtc-builtins.so.%d.1", MAJOR);
  if (!dlopen(path, RTLD_NOW)) {
    sprintf(program->log, "failed to open %.64s", path);
    return BUILTIN_OPERATION_FAILURE;
  }
  bool found = !*program->header;
  int target = 0;
  for (int at = 0; at < count; at++) {
    sscanf(options[at], "--gpu-architecture=%*[a-z]_%d", &target);
    if (sscanf(options[at], "--include-path=%3999[^\n]", folder) == 1) {
      sprintf(path, "%s/%s", folder, program->header);
      found |= access(path, R_OK) == 0;
    }
  }
  RULE(target >= ALL_ARCHITECTURES[DROPPED], "an architecture that this release dropped");
  if (!found) {
    sprintf(program->log, "cannot open source file %s", program->header);
    return COMPILATION;
  }
  sprintf(program->ptx, ".target sm_%d\n.visible .entry %s()\n{ ret; }\n", target, program->name);
  return OK;
}

int nvrtcDestroyProgram(Program** program) {
  free(*program);
  return OK;
}

int nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
  *bytes = strlen(program->log) + 1;
  return OK;
}

int nvrtcGetProgramLog(Program* program, char* log) {
  strcpy(log, program->log);
  return OK;
}

int nvrtcGetPTXSize(Program* program, size_t* bytes) {
  *bytes = strlen(program->ptx) + 1;
  return OK;
}

int nvrtcGetPTX(Program* program, char* ptx) {
  strcpy(ptx, program->ptx);
  return OK;
}

int nvrtcGetCUBINSize(Program* program, size_t* bytes) {
  *bytes = 0;
  return OK;
}
