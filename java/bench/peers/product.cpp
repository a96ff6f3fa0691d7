// One large square F32 product. Requests: resident SIZE REPEATS, on device memory through cuBLAS, and
// xt SIZE REPEATS TILE, on pinned host memory through cuBLASXt. Answers: the seconds, after a warm-up.
#include <cublasXt.h>
#include <cublas_v2.h>

#include <cstring>

#include "device.h"

using namespace peer;

namespace {

const float one = 1, zero = 0;

// Floats spread evenly over -1 to 1, to be repeated through a matrix.
const std::vector<char>& pattern() {
  static const std::vector<char> bytes = [] {
    std::vector<char> values(size_t{16} << 20);
    Random random;
    for (size_t at = 0; at < values.size(); at += sizeof(float)) {
      float value = static_cast<int32_t>(random() >> 32) * 0x1p-31f;
      std::memcpy(&values[at], &value, sizeof value);
    }
    return values;
  }();
  return bytes;
}

float* floats(const Memory& memory) { return reinterpret_cast<float*>(memory.get()); }

Answer resident(const Request& request) {
  const size_t n = request.count(0), bytes = n * n * sizeof(float);
  const Memory a = device_memory(bytes, pattern()), b = device_memory(bytes, pattern());
  const Memory c = device_memory(bytes, pattern());
  cublasHandle_t handle = nullptr;
  CHECK(cublasCreate(&handle));
  const std::shared_ptr<cublasContext> owner(handle, cublasDestroy);
  return {warm_seconds(request.count(1), [&] {
    CHECK(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, floats(b), n, floats(a), n, &zero, floats(c), n));
    CHECK(cudaDeviceSynchronize());
  })};
}

// Pinning is slow, so the three matrices are kept from one request to the next. The process's end frees them.
float* pinned_matrices(size_t n) {
  static void* memory = nullptr;
  static size_t size = 0;
  const size_t bytes = 3 * n * n * sizeof(float);
  if (size != bytes) {
    if (size != 0) CHECK(cudaFreeHost(memory));
    size = 0;
    CHECK(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable));
    size = bytes;
    for (size_t at = 0; at < bytes; at += pattern().size()) {
      std::memcpy(static_cast<char*>(memory) + at, pattern().data(), std::min(pattern().size(), bytes - at));
    }
  }
  return static_cast<float*>(memory);
}

Answer xt(const Request& request) {
  const size_t n = request.count(0);
  float *a = pinned_matrices(n), *b = a + n * n, *c = b + n * n;
  cublasXtHandle_t handle = nullptr;
  CHECK(cublasXtCreate(&handle));
  const std::shared_ptr<cublasXtContext> owner(handle, cublasXtDestroy);
  int device = 0;
  CHECK(cublasXtDeviceSelect(handle, 1, &device));
  CHECK(cublasXtSetBlockDim(handle, static_cast<int>(request.count(2))));
  return {warm_seconds(request.count(1), [&] {
    CHECK(cublasXtSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, b, n, a, n, &zero, c, n));
    CHECK(cudaDeviceSynchronize());
  })};
}

}  // namespace

int main() { return serve(open_device, {{"resident", resident}, {"xt", xt}}); }
