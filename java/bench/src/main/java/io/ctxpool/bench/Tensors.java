package io.ctxpool.bench;

import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Kernel;
import io.ctxpool.KernelSource;
import io.ctxpool.Launch;
import io.ctxpool.Lease;
import java.util.Map;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/**
 * Named buffers of random data, to be saved and restored. Each word is a hash of its position and
 * of a version, so another process can check them all without a copy.
 */
final class Tensors implements AutoCloseable {
  private static final String SOURCE =
      """
      typedef unsigned long long u64;

      extern "C" __global__ void visit(u64* data, u64 words, u64 first, u64 version, u64 from, u64 to,
                                       u64 part_version, int check, u64* wrong) {
        u64 misses = 0;
        for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < words; i += (u64)gridDim.x * blockDim.x) {
          u64 at = first + i;
          u64 x = (at + ((at >= from && at < to ? part_version : version) << 48)) * 0x9e3779b97f4a7c15ULL;
          x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
          x ^= x >> 27;
          if (check) misses += data[i] != x; else data[i] = x;
        }
        if (misses) atomicAdd(wrong, misses);
      }
      """;

  final long bytes;
  final long[] sizes;
  final ContextPool pool;
  private final GpuRuntime gpu;

  /** The words that {@link #changePart} changes: a 128th of them, lined up with nothing. */
  private final long from;

  private final long to;
  private long version = 1;
  private long partVersion = 1;
  private @Nullable Kernel kernel;

  /** Describes the buffers as {@link #create} leaves them. It makes none. */
  Tensors(GpuRuntime gpu, Shape shape, long bytes) {
    this.gpu = gpu;
    this.bytes = bytes;
    this.sizes = shape.sizes(bytes);
    this.pool = gpu.limitedPool(1, 1);
    this.from = bytes / 8 / 3;
    this.to = from + bytes / 8 / 128;
  }

  static Tensors create(GpuRuntime gpu, Shape shape, long bytes) {
    Tensors tensors = new Tensors(gpu, shape, bytes);
    try {
      for (int i = 0; i < tensors.sizes.length; i++) {
        gpu.allocateUninitialized("b" + i, 0, DType.I64, tensors.sizes[i] / 8);
      }
      tensors.visit(0, Long.MAX_VALUE, /* check= */ false);
      return tensors;
    } catch (RuntimeException e) {
      tensors.close();
      throw e;
    }
  }

  void changeAll() {
    version = ++partVersion;
    visit(0, Long.MAX_VALUE, /* check= */ false);
  }

  /** Changes the same stretch each time: 64 MiB of 8 GiB. */
  void changePart() {
    partVersion++;
    visit(from, to, /* check= */ false);
  }

  /** Throws unless every word is as it was last written. */
  void verify() {
    visit(0, Long.MAX_VALUE, /* check= */ true);
  }

  /** Closes the buffers and gives their memory back, so that a restore has to make them anew. */
  void drop() {
    gpu.buffers().values().forEach(DeviceBuffer::close);
    gpu.trim();
  }

  @Override
  public void close() {
    pool.close();
    drop();
  }

  /** Writes or checks every buffer that has a word from {@code start} up to {@code end}. */
  private void visit(long start, long end, boolean check) {
    Map<String, DeviceBuffer> buffers = gpu.buffers();
    long[] wrong = {0};
    try (Lease ctx = pool.acquire(0);
        DeviceBuffer counter = ctx.device().allocate(DType.I64, 1)) {
      long first = 0;
      long wrongOnHost = 0;
      for (int i = 0; i < sizes.length; first += sizes[i++] / 8) {
        if (first >= end || first + sizes[i] / 8 <= start) {
          continue;
        }
        DeviceBuffer buffer = Objects.requireNonNull(buffers.get("b" + i), "a buffer is missing");
        if (Bench.ON_GPU) {
          ctx.launch(launch(buffer, first, check, counter));
        } else {
          wrongOnHost += visitOnHost(ctx, buffer, first, check);
        }
      }
      ctx.download(counter, wrong);
      ctx.synchronize();
      wrong[0] += wrongOnHost;
    }
    if (wrong[0] != 0) {
      throw new IllegalStateException(wrong[0] + " of " + bytes / 8 + " words came back wrong");
    }
  }

  private Launch launch(DeviceBuffer buffer, long first, boolean check, DeviceBuffer counter) {
    if (kernel == null) {
      kernel = gpu.loadKernel("visit", KernelSource.cuda(SOURCE));
    }
    return Launch.builder(kernel)
        .grid((int) Math.min(4096, buffer.elements() / 1024 + 1))
        .block(256)
        .writes(buffer)
        .value(buffer.elements())
        .value(first)
        .value(version)
        .value(from)
        .value(to)
        .value(partVersion)
        .value(check ? 1 : 0)
        .writes(counter)
        .build();
  }

  /** What the kernel does, for the back end that has no kernels. */
  private long visitOnHost(Lease ctx, DeviceBuffer buffer, long first, boolean check) {
    long[] piece = new long[(int) Math.min(1 << 18, buffer.elements())];
    long wrong = 0;
    for (long offset = 0; offset < buffer.elements(); offset += piece.length) {
      int length = (int) Math.min(piece.length, buffer.elements() - offset);
      if (check) {
        ctx.download(buffer, offset, piece, 0, length);
      }
      for (int i = 0; i < length; i++) {
        long at = first + offset + i;
        long x =
            (at + (((at >= from && at < to) ? partVersion : version) << 48)) * 0x9e3779b97f4a7c15L;
        x = (x ^ (x >>> 30)) * 0xbf58476d1ce4e5b9L;
        x ^= x >>> 27;
        wrong += (check && piece[i] != x) ? 1 : 0;
        piece[i] = x;
      }
      if (!check) {
        ctx.upload(buffer, offset, piece, 0, length);
      }
    }
    return wrong;
  }
}
