// What the driver's own allocator, copies and checkpoint can do.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device.h"

using namespace peer;

namespace {

// Looked up at run time, so that an older driver loses only the baselines that it lacks.
template <class... Arguments>
auto driver(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw Skip(std::string("the driver has no ") + name);
  return reinterpret_cast<CUresult (*)(Arguments...)>(function);
}

Memory random_on_device(size_t bytes) {
  std::vector<char> pattern(16 << 20);
  Random().fill(pattern.data(), pattern.size());
  return device_memory(bytes, pattern);
}

// Random bytes, touched by many threads, which makes pinning them far quicker than cudaHostAlloc.
Memory random_on_host(size_t bytes, bool pinned) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::runtime_error("cannot map " + std::to_string(bytes) + " bytes");
  Memory memory(static_cast<char*>(address), [=](char* start) {
    if (pinned) cudaHostUnregister(start);
    munmap(start, bytes);
  });
  madvise(address, bytes, MADV_HUGEPAGE);
  const size_t threads = 16, share = bytes / threads / 8 * 8;
  in_parallel(threads, [&](size_t thread) { Random{thread + 1}.fill(memory.get() + thread * share, share); });
  if (pinned) CHECK(cudaHostRegister(address, bytes, cudaHostRegisterDefault));
  return memory;
}

Numbers time_copy(const Memory& to, const Memory& from, const Request& request, cudaMemcpyKind kind) {
  const Stream stream = new_stream();
  const size_t bytes = request.count(0);
  return warm_seconds(request.count(1), [&] {
    CHECK(cudaMemcpyAsync(to.get(), from.get(), bytes, kind, stream.get()));
    CHECK(cudaStreamSynchronize(stream.get()));
  });
}

// BYTES REPEATS: the seconds to the device, and back.
template <bool pinned>
Answer across_the_bus(const Request& request) {
  const Memory device = random_on_device(request.count(0)), host = random_on_host(request.count(0), pinned);
  return {time_copy(device, host, request, cudaMemcpyHostToDevice),
          time_copy(host, device, request, cudaMemcpyDeviceToHost)};
}

// BYTES REPEATS: the seconds.
Answer within_the_device(const Request& request) {
  const Memory from = random_on_device(request.count(0)), to = random_on_device(request.count(0));
  return {time_copy(to, from, request, cudaMemcpyDeviceToDevice)};
}

// SCHEDULE HELD USED BYTES...: pairs a second, from a pool that keeps its memory, with HELD blocks open at once. A
// block that is USED is zeroed, and has its first KiB copied out.
Answer allocate(const Request& request) {
  const auto take = driver<CUdeviceptr*, size_t, CUstream>("cuMemAllocAsync");
  const auto give = driver<CUdeviceptr, CUstream>("cuMemFreeAsync");
  cudaMemPool_t pool = nullptr;
  uint64_t everything = UINT64_MAX;
  CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
  CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
  const Stream stream = new_stream();
  const size_t held = request.count(3), used = request.count(4);
  std::vector<size_t> sizes;
  for (size_t i = 5; i < request.words.size(); i++) sizes.push_back(request.count(i));
  const Memory out = random_on_device(1024);
  std::vector<CUdeviceptr> blocks(held);
  return {Schedule(request).per_second(1, sizes.size(), [&](size_t) {
    for (size_t first = 0; first < sizes.size(); first += held) {
      for (size_t i = 0; i < held; i++) {
        CHECK(take(&blocks[i], sizes[first + i], stream.get()));
        if (!used) continue;
        void* block = reinterpret_cast<void*>(blocks[i]);
        CHECK(cudaMemsetAsync(block, 0, sizes[first + i], stream.get()));
        CHECK(cudaMemcpyAsync(out.get(), block, 1024, cudaMemcpyDeviceToDevice, stream.get()));
      }
      for (CUdeviceptr block : blocks) CHECK(give(block, stream.get()));
    }
    CHECK(cudaStreamSynchronize(stream.get()));
  })};
}

// BYTES REPEATS: the seconds that the driver takes to move this process off the GPU and back.
Answer checkpoint(const Request& request) {
  const auto step = [](const std::string& verb) {
    const std::string name = "cuCheckpointProcess" + verb;
    uint64_t defaults[8] = {};  // Each step's arguments take 64 bytes.
    const CUresult status = driver<int, void*>(name.c_str())(getpid(), defaults);
    if (status == CUDA_ERROR_NOT_SUPPORTED) throw Skip(name + " is not supported here");
    check(status, name.c_str());
  };
  const Memory memory = random_on_device(request.count(0));
  Numbers times(request.count(1));
  for (double& time : times) {
    time = seconds([&] {
      for (const char* verb : {"Lock", "Checkpoint", "Restore", "Unlock"}) step(verb);
    });
  }
  return {times};
}

}  // namespace

int main() {
  return serve(open_device, {{"pinned", across_the_bus<true>},
                             {"pageable", across_the_bus<false>},
                             {"device", within_the_device},
                             {"allocate", allocate},
                             {"checkpoint", checkpoint}});
}
