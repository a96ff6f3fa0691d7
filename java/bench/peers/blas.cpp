// Square matrix products through cuBLAS. The threads share one input, and each has a stream, another input and an
// output of its own. Requests: SCHEDULE TYPE SIZE BATCH THREADS. Answers: products a second, device bytes taken.
#include <cublas_v2.h>

#include <cstring>
#include <mutex>

#include "device.h"

using namespace peer;

namespace {

using Handle = std::shared_ptr<cublasContext>;

Handle new_handle() {
  cublasHandle_t handle = nullptr;
  CHECK(cublasCreate(&handle));
  return Handle(handle, cublasDestroy);
}

// Spread evenly over -1 to 1. A BF16 is the upper half of a float.
std::vector<char> random_values(size_t count, size_t width) {
  std::vector<char> values(count * width);
  Random random;
  for (size_t i = 0; i < count; i++) {
    float value = static_cast<int32_t>(random() >> 32) * 0x1p-31f;
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    uint16_t upper = bits >> 16;
    width == 4 ? std::memcpy(&values[i * 4], &bits, 4) : std::memcpy(&values[i * 2], &upper, 2);
  }
  return values;
}

struct Worker {
  Stream stream;
  Memory b, c;
  Handle handle;
};

// Row-major c = a·b is column-major c = b·a.
void multiply(const Worker& worker, const Memory& a, int n, bool bf16) {
  const float one = 1, zero = 0;
  cublasHandle_t handle = worker.handle.get();
  void *left = worker.b.get(), *right = a.get(), *out = worker.c.get();
  if (bf16) {
    CHECK(cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, left, CUDA_R_16BF, n, right, CUDA_R_16BF, n,
                       &zero, out, CUDA_R_16BF, n, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  } else {
    CHECK(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, static_cast<float*>(left), n,
                      static_cast<float*>(right), n, &zero, static_cast<float*>(out), n));
  }
}

using Graph = std::shared_ptr<CUgraphExec_st>;

template <class Enqueue>
Graph capture(const Stream& stream, Enqueue&& enqueue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  CHECK(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed));
  enqueue();
  CHECK(cudaStreamEndCapture(stream.get(), &graph));
  CHECK(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
  CHECK(cudaGraphDestroy(graph));
  return Graph(runnable, cudaGraphExecDestroy);
}

enum Way { OWN, LOCKED, GRAPH };

template <Way way>
Answer products(const Request& request) {
  const bool locked = way == LOCKED;
  const bool bf16 = request.text(3) == "BF16";
  const size_t n = request.count(4), batch = request.count(5), threads = request.count(6);
  const std::vector<char> values = random_values(n * n, bf16 ? 2 : 4);

  const double bare = free_bytes();
  const Memory a = device_memory(values.size(), values);
  std::vector<Worker> workers;
  for (size_t i = 0; i < threads; i++) {
    Worker worker{new_stream(), device_memory(values.size(), values), device_memory(values.size(), values),
                  locked && i > 0 ? workers[0].handle : new_handle()};
    CHECK(cublasSetStream(worker.handle.get(), worker.stream.get()));
    multiply(worker, a, n, bf16);  // Loads the kernel, which would outlast the warm-up.
    CHECK(cudaDeviceSynchronize());
    workers.push_back(worker);
  }

  std::vector<Graph> graphs;
  for (size_t thread = 0; way == GRAPH && thread < threads; thread++) {
    graphs.push_back(capture(workers[thread].stream, [&] {
      for (size_t i = 0; i < batch; i++) multiply(workers[thread], a, n, bf16);
    }));
  }

  std::mutex lock;
  const Numbers rates = Schedule(request).per_second(threads, batch, [&](size_t thread) {
    const Worker& worker = workers[thread];
    if (way == GRAPH) CHECK(cudaGraphLaunch(graphs[thread].get(), worker.stream.get()));
    for (size_t i = 0; way != GRAPH && i < batch; i++) {
      std::unique_lock<std::mutex> guard(lock, std::defer_lock);
      if (locked) {
        guard.lock();
        CHECK(cublasSetStream(worker.handle.get(), worker.stream.get()));
      }
      multiply(worker, a, n, bf16);
    }
    CHECK(cudaStreamSynchronize(worker.stream.get()));
  });
  return {rates, {bare - free_bytes()}};
}

}  // namespace

int main() {
  return serve(open_device, {{"own", products<OWN>}, {"locked", products<LOCKED>}, {"graph", products<GRAPH>}});
}
