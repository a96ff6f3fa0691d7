// What a step loses to copies that overlap it, in bare CUDA. A step is some products, and then a write of each of 128
// buffers. Requests: BYTES SIZE PRODUCTS ROUNDS. Answers: the seconds lost to a copy on the device, and to one
// into pinned memory.
#include <cublas_v2.h>

#include "device.h"

using namespace peer;

namespace {

constexpr size_t BUFFERS = 128;

Answer lost(const Request& request) {
  const size_t bytes = request.count(0), piece = bytes / BUFFERS, products = request.count(2);
  const int n = request.count(1);
  std::vector<char> values(1 << 20);
  Random random;
  std::generate_n(reinterpret_cast<float*>(values.data()), values.size() / 4,
                  [&] { return static_cast<int32_t>(random() >> 32) * 0x1p-31f; });
  const Memory state = device_memory(bytes, values), spare = device_memory(bytes, values);
  const Memory in = device_memory(4ull * n * n, values), out = device_memory(4ull * n * n, values);
  void* address = nullptr;
  CHECK(cudaMallocHost(&address, bytes));
  const Memory pinned(static_cast<char*>(address), cudaFreeHost);

  const Stream work = new_stream(), side = new_stream();
  cublasHandle_t raw = nullptr;
  CHECK(cublasCreate(&raw));
  const std::shared_ptr<cublasContext> handle(raw, cublasDestroy);
  CHECK(cublasSetStream(raw, work.get()));
  std::vector<std::shared_ptr<CUevent_st>> copied;
  for (cudaEvent_t event; copied.size() < BUFFERS; copied.emplace_back(event, cudaEventDestroy)) {
    CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }

  const auto step = [&](char* copy) {
    return seconds([&] {
      for (size_t i = 0; copy && i < BUFFERS; i++) {
        CHECK(cudaMemcpyAsync(copy + i * piece, state.get() + i * piece, piece, cudaMemcpyDefault, side.get()));
        CHECK(cudaEventRecord(copied[i].get(), side.get()));
      }
      const float one = 1, zero = 0, *x = reinterpret_cast<float*>(in.get());
      for (size_t i = 0; i < products; i++) {
        CHECK(cublasSgemm(raw, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, x, n, x, n, &zero,
                          reinterpret_cast<float*>(out.get()), n));
      }
      for (size_t i = 0; i < BUFFERS; i++) {
        if (copy) CHECK(cudaStreamWaitEvent(work.get(), copied[i].get()));
        CHECK(cudaMemsetAsync(state.get() + i * piece, i, piece, work.get()));
      }
      CHECK(cudaStreamSynchronize(work.get()));
    });
  };
  step(nullptr);
  Numbers on_device, on_host;
  for (size_t round = 0; round < request.count(3); round++) {
    const double with_device = step(spare.get()), plain = step(nullptr), with_host = step(pinned.get());
    on_device.push_back(with_device - plain);
    on_host.push_back(with_host - plain);
  }
  return {on_device, on_host};
}

}  // namespace

int main() { return serve(open_device, {{"lost", lost}}); }
