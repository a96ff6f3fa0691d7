// cuBLAS and cuBLASLt of CUDA release MAJOR. cuBLASLt has no algorithms, so every product is a cublasSgemm.
#include "driver.h"

enum { ARCH_MISMATCH = 8, NOT_SUPPORTED = 15 };

static int create(Object** handle) {
  int card = stand_in_current();
  if (MAJOR >= 13 && stand_in.capability[card] < 75) return ARCH_MISMATCH;
  *handle = stand_in_make(LIBRARY, card, 0);
  return OK;
}

static int use(Object* handle) {
  RULE(stand_in_card_of(handle, LIBRARY) == stand_in_current(), "a handle of another device");
  return OK;
}

static int destroy(Object* handle) {
  use(handle);
  handle->kind = DESTROYED;
  return OK;
}

int cublasLtCreate(Object** handle) { return create(handle); }

int cublasLtDestroy(Object* handle) { return destroy(handle); }

int cublasLtMatmulAlgoGetHeuristic(Object* handle) {
  use(handle);
  return NOT_SUPPORTED;
}

int cublasLtMatmulDescCreate(void) { return OK; }

int cublasLtMatmulDescSetAttribute(void) { return OK; }

int cublasLtMatrixLayoutCreate(void) { return OK; }

int cublasLtMatmulPreferenceCreate(void) { return OK; }

int cublasLtMatmulPreferenceSetAttribute(void) { return OK; }

int cublasGetProperty(int property, int* value) {
  *value = property == 0 ? MAJOR : 1;
  return OK;
}

int cublasCreate_v2(Object** handle) { return create(handle); }

int cublasDestroy_v2(Object* handle) { return destroy(handle); }

int cublasSetMathMode(Object* handle) { return use(handle); }

int cublasSetPointerMode_v2(Object* handle) { return use(handle); }

int cublasSetAtomicsMode(Object* handle) { return use(handle); }

int cublasSetSmCountTarget(Object* handle) { return use(handle); }

int cublasSetStream_v2(Object* handle, Object* stream) {
  handle->detail = (u64)stream;
  return use(handle);
}

int cublasSetWorkspace_v2(Object* handle, u64 address, u64 bytes) {
  stand_in_reach(handle->card, BY_KERNEL, address, bytes);
  return use(handle);
}

static float* matrix(int card, u64 address, u64 rows, u64 columns, u64 stride) {
  RULE(stride >= rows, "a leading dimension that is less than a column");
  return stand_in_reach(card, BY_KERNEL, address, ((columns - 1) * stride + rows) * sizeof(float));
}

int cublasSgemm_v2(Object* handle, int flip_a, int flip_b, int m, int n, int k, const float* alpha,
                   u64 a_address, int lda, u64 b_address, int ldb, const float* beta, u64 c_address,
                   int ldc) {
  use(handle);
  int card = stand_in_enqueue((Object*)handle->detail);
  const float* a = matrix(card, a_address, flip_a ? k : m, flip_a ? m : k, lda);
  const float* b = matrix(card, b_address, flip_b ? n : k, flip_b ? k : n, ldb);
  float* c = matrix(card, c_address, m, n, ldc);
  for (long column = 0; column < n; column++) {
    for (long row = 0; row < m; row++) {
      float sum = 0, *out = &c[column * ldc + row];
      for (long at = 0; at < k; at++) {
        sum +=
            a[flip_a ? row * lda + at : at * lda + row] * b[flip_b ? at * ldb + column : column * ldb + at];
      }
      *out = *alpha * sum + (*beta == 0 ? 0 : *beta * *out);
    }
  }
  return OK;
}
