// The kernels that ctxpool itself needs. After a change, run `python3 make_ptx.py` to renew builtin.ptx.

typedef unsigned int u32;
typedef unsigned long long u64;

// The block size that builtin.rs launches with, and the loads that each thread keeps in flight.
#define THREADS 256
#define DEPTH 4

// One block's work. The table is in host memory, so a block reads its entry once.
struct Piece {
  u64 from;
  u64 to;  // for a fingerprint, the number of the piece's first word
  u64 bytes;
  u64 group;
};

__device__ __forceinline__ Piece own_piece(const Piece* table) {
  __shared__ u64 fields[4];
  if (threadIdx.x < 4) fields[threadIdx.x] = ((const volatile u64*)(table + blockIdx.x))[threadIdx.x];
  __syncthreads();
  return Piece{fields[0], fields[1], fields[2], fields[3]};
}

// The 16 bytes that start `skew` bytes into an aligned word.
template <bool SKEWED>
__device__ __forceinline__ uint4 load(const uint4* word, u32 skew) {
  uint4 low = word[0];
  if (!SKEWED) return low;
  uint4 high = word[1];
  u32 a = low.x, b = low.y, c = low.z, d = low.w, e = high.x, f = high.y;
  if (skew & 8) a = c, b = d, c = e, d = f, e = high.z, f = high.w;
  if (skew & 4) a = b, b = c, c = d, d = e, e = f;
  u32 bits = (skew & 3) * 8;
  return make_uint4(__funnelshift_r(a, b, bits), __funnelshift_r(b, c, bits), __funnelshift_r(c, d, bits),
                    __funnelshift_r(d, e, bits));
}

template <bool SKEWED>
__device__ __forceinline__ void copy_words(const uint4* from, uint4* to, u32 words, u32 skew) {
  u32 at = threadIdx.x;
  for (; at + (DEPTH - 1) * THREADS < words; at += DEPTH * THREADS) {
    uint4 held[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) held[i] = load<SKEWED>(from + at + i * THREADS, skew);
#pragma unroll
    for (int i = 0; i < DEPTH; i++) to[at + i * THREADS] = held[i];
  }
  for (; at < words; at += THREADS) to[at] = load<SKEWED>(from + at, skew);
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_many(const Piece* table) {
  Piece piece = own_piece(table);
  const unsigned char* from = (const unsigned char*)piece.from;
  unsigned char* to = (unsigned char*)piece.to;
  u32 bytes = (u32)piece.bytes;

  // Whole words go to aligned targets. The ends go byte by byte, and are wide enough that no word is read
  // from outside the source.
  u32 head = (u32)(0 - piece.to) & 15;
  u32 skew = (u32)(piece.from + head) & 15;
  u32 margin = skew ? 16 : 0;
  head = min(head + margin, bytes);
  u32 words = bytes - head > margin ? (bytes - head - margin) / 16 : 0;
  u32 tail = head + words * 16;
  if (threadIdx.x < head) to[threadIdx.x] = from[threadIdx.x];
  if (tail + threadIdx.x < bytes) to[tail + threadIdx.x] = from[tail + threadIdx.x];
  if (skew) {
    copy_words<true>((const uint4*)(from + head - skew), (uint4*)(to + head), words, skew);
  } else {
    copy_words<false>((const uint4*)(from + head), (uint4*)(to + head), words, 0);
  }
}

// fingerprint.rs defines this sum.
__device__ __forceinline__ void add_word(u64& first, u64& second, uint4 word, u64 position) {
  u32 a = word.x, b = word.y, c = word.z, d = word.w;
  u32 low = (u32)position, high = (u32)(position >> 32);
#pragma unroll
  for (int round = 0; round < 7; round++) {
    u64 p = (u64)a * 0xD2511F53u, q = (u64)c * 0xCD9E8D57u;
    a = (u32)(q >> 32) ^ b ^ low;
    b = (u32)q;
    c = (u32)(p >> 32) ^ d ^ high;
    d = (u32)p;
    low += 0x9E3779B9u;
    high += 0xBB67AE85u;
  }
  first += a | (u64)b << 32;
  second += c | (u64)d << 32;
}

// Leaves each piece's sum in place of its `from` and `to`.
extern "C" __global__ void __launch_bounds__(THREADS) fingerprint(Piece* table) {
  Piece piece = own_piece(table);
  const uint4* from = (const uint4*)piece.from;
  u32 words = (u32)(piece.bytes / 16), rest = (u32)(piece.bytes % 16);
  u64 first = 0, second = 0;

  u32 at = threadIdx.x;
  for (; at + (DEPTH - 1) * THREADS < words; at += DEPTH * THREADS) {
    uint4 held[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) held[i] = from[at + i * THREADS];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) add_word(first, second, held[i], piece.to + at + i * THREADS);
  }
  for (; at < words; at += THREADS) add_word(first, second, from[at], piece.to + at);
  if (rest && threadIdx.x == 0) {
    const unsigned char* last = (const unsigned char*)(from + words);
    u64 low = 0, high = 0;
    for (u32 i = 0; i < rest; i++) {
      u64 shifted = (u64)last[i] << (i % 8 * 8);
      if (i < 8) low |= shifted; else high |= shifted;
    }
    add_word(first, second, make_uint4(low, low >> 32, high, high >> 32), piece.to + words);
  }

  __shared__ ulonglong2 warps[THREADS / 32];
  for (int step = 16; step > 0; step /= 2) {
    first += __shfl_down_sync(~0u, first, step);
    second += __shfl_down_sync(~0u, second, step);
  }
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = make_ulonglong2(first, second);
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / 32; warp++) first += warps[warp].x, second += warps[warp].y;
    *(ulonglong2*)(table + blockIdx.x) = make_ulonglong2(first, second);
  }
}

// `Rearrange` in maths.rs describes the fields.
struct Rearrange {
  u64 from, from_stride, to, rows, columns, flag;
  bool wide, transpose, keep_below, keep_above;
};

template <typename Bits>
__device__ __forceinline__ void rearrange_tiles(const Rearrange& job, Bits exponent, Bits (*tile)[33]) {
  const Bits* from = (const Bits*)job.from;
  Bits* to = (Bits*)job.to;
  u32 x = threadIdx.x % 32;
  u64 across = (job.columns + 31) / 32, tiles = across * ((job.rows + 31) / 32);
  for (u64 index = blockIdx.x; index < tiles; index += gridDim.x) {
    u64 top = index / across * 32, left = index % across * 32;
    for (u32 y = threadIdx.x / 32; y < 32; y += THREADS / 32) {
      u64 row = top + y, column = left + x;
      if (row >= job.rows || column >= job.columns) continue;
      bool kept = row == column || (row > column ? job.keep_below : job.keep_above);
      Bits value = kept ? from[row * job.from_stride + column] : 0;
      if (job.flag && (value & exponent) == exponent) *(u32*)job.flag = 1;
      if (job.transpose) tile[y][x] = value; else to[row * job.columns + column] = value;
    }
    if (!job.transpose) continue;
    __syncthreads();
    for (u32 y = threadIdx.x / 32; y < 32; y += THREADS / 32) {
      if (top + x < job.rows && left + y < job.columns) to[(left + y) * job.rows + top + x] = tile[x][y];
    }
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) rearrange(Rearrange job) {
  __shared__ u64 tile[32][33];
  if (job.wide) {
    rearrange_tiles<u64>(job, 0x7FF0000000000000ull, tile);
  } else {
    rearrange_tiles<u32>(job, 0x7F800000u, (u32(*)[33])tile);
  }
}

// `MapFloats` in maths.rs describes the fields, and `builtin.rs` numbers the types and activations.
struct MapFloats {
  u64 from, to, elements, bias, columns;
  u32 from_type, to_type, activation;
};
enum { F32, F16, BF16, F64 };
enum { RELU = 1, GELU };

template <typename T>
__device__ __forceinline__ T read_float(u64 base, u64 at, u32 type) {
  if (sizeof(T) == 8) return ((const double*)base)[at];
  if (type == F32) return ((const float*)base)[at];
  unsigned short bits = ((const unsigned short*)base)[at];
  if (type == BF16) return __uint_as_float((u32)bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ void write_float(u64 base, u64 at, u32, double value) { ((double*)base)[at] = value; }

__device__ __forceinline__ void write_float(u64 base, u64 at, u32 type, float value) {
  if (type == F32) {
    ((float*)base)[at] = value;
    return;
  }
  u32 wide = __float_as_uint(value);
  unsigned short bits = value != value ? wide >> 16 | 0x40 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  if (type == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  ((unsigned short*)base)[at] = bits;
}

template <typename T>
__device__ __forceinline__ void map_elements(const MapFloats& job) {
  const u64 step = (u64)gridDim.x * DEPTH * THREADS;
  for (u64 first = (u64)blockIdx.x * DEPTH * THREADS + threadIdx.x; first < job.elements; first += step) {
    T held[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      u64 at = first + i * THREADS;
      held[i] = at < job.elements ? read_float<T>(job.from, at, job.from_type) : 0;
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      u64 at = first + i * THREADS;
      if (at >= job.elements) break;
      T x = held[i];
      if (job.bias) x += read_float<T>(job.bias, at % job.columns, job.to_type);
      if (job.activation == RELU && x < 0) x = 0;
      if (job.activation == GELU) x = x / 2 * (1 + tanh((T)0.7978845608028654 * (x + (T)0.044715 * x * x * x)));
      write_float(job.to, at, job.to_type, x);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) map_floats(MapFloats job) {
  if (job.to_type == F64) {
    map_elements<double>(job);
  } else {
    map_elements<float>(job);
  }
}
