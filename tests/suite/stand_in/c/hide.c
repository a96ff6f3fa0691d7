// For LD_AUDIT: keeps the loader from any of NVIDIA's libraries outside the folder STAND_IN_ROOT, so that a
// test sees the same machine whether or not CUDA is installed.
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int begins(const char* text, const char* start) { return !strncmp(text, start, strlen(start)); }

unsigned la_version(unsigned version) { return version; }

char* la_objsearch(const char* path, uintptr_t* cookie, unsigned stage) {
  // The loader holds its lock while it calls this.
  static char nowhere[512];
  const char* file = strrchr(path, '/');
  if (!file || begins(path, getenv("STAND_IN_ROOT"))) return (char*)path;
  if (!begins(file, "/libcu") && !begins(file, "/libnv") && !begins(file, "/libnccl")) return (char*)path;
  snprintf(nowhere, sizeof nowhere, "/nonexistent%s", file);
  return nowhere;
}
