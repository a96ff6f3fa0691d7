package io.ctxpool.javacpp;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import io.ctxpool.Backend;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.BiFunction;
import java.util.function.Consumer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.Pointer;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** On the host back end, where JavaCPP's own native code can follow the pointers. */
class JavaCppInteropTest {
  private final GpuRuntime gpu = GpuRuntime.builder().backend(Backend.HOST).open();
  private final Lease ctx = gpu.limitedPool(1, 1).acquire(0);
  private final DeviceBuffer x = gpu.allocate("x", 0, DType.F32, 3, 2);

  @AfterEach
  void close() {
    ctx.close();
    gpu.close();
  }

  @Test
  void aCheckpointCapturesWhatJavaCppWroteThroughAView(@TempDir Path dir) {
    ctx.upload(x, new float[] {1, 2, 3, 4, 5, 6});
    ctx.synchronize();
    DeviceBuffer row = x.slice(1, 1);
    writing(
        row,
        cuda -> {
          try (FloatPointer floats = cuda.floats(row)) {
            floats.put(floats.get(0) * 10, floats.get(1) * 10);
          }
        });
    gpu.checkpoint(dir);
    ctx.zero(x);
    gpu.restore(dir);

    float[] values = new float[6];
    ctx.download(x, values);
    assertArrayEquals(new float[] {1, 2, 30, 40, 5, 6}, values);
  }

  @Test
  void eachPointerSpansItsBuffer() {
    assertSpans(DType.F8_E4M3, JavaCppInterop::bytes);
    assertSpans(DType.F64, JavaCppInterop::bytes);
    assertSpans(DType.BF16, JavaCppInterop::shorts);
    assertSpans(DType.U32, JavaCppInterop::ints);
    assertSpans(DType.I64, JavaCppInterop::longs);
    assertSpans(DType.F32, JavaCppInterop::floats);
    assertSpans(DType.C64, JavaCppInterop::floats);
    assertSpans(DType.F64, JavaCppInterop::doubles);
  }

  @Test
  void aBufferMustBeDeclaredAndOfThePointersType() {
    DeviceBuffer other = gpu.allocate("other", 0, DType.F32, 2);
    Class<IllegalArgumentException> refused = IllegalArgumentException.class;
    assertFails(refused, () -> writing(x, cuda -> cuda.floats(other)), "reads and writes");
    assertFails(refused, () -> writing(x, cuda -> cuda.doubles(x)), "[F64], not \"x\" F32");
    writing(x, cuda -> assertEquals(x.address(), cuda.floats(gpu.buffer("x")).address()));
  }

  @Test
  void nothingIsGivenAfterTheBlock() {
    AtomicReference<JavaCppInterop> kept = new AtomicReference<>();
    writing(x, kept::set);
    assertFails(IllegalStateException.class, () -> kept.get().floats(x), "closed");
    assertFails(IllegalStateException.class, () -> kept.get().stream(), "closed");
  }

  @Test
  void theHostBackEndGivesNothingThatWouldCrashCuda() {
    assertFails(IllegalStateException.class, () -> writing(x, JavaCppInterop::stream), "no stream");
    assertFails(IllegalStateException.class, () -> writing(x, JavaCppInterop::cublas), "no cuBLAS");
    assertFails(
        IllegalStateException.class, () -> writing(x, JavaCppInterop::cusolver), "no cuSOLVER");
  }

  private void assertSpans(DType dtype, BiFunction<JavaCppInterop, DeviceBuffer, Pointer> view) {
    try (DeviceBuffer buffer = gpu.device(0).allocate(dtype, 5, 3)) {
      JavaCppInterop.run(
          ctx,
          List.of(buffer),
          List.of(),
          cuda -> {
            Pointer pointer = view.apply(cuda, buffer);
            assertEquals(buffer.address(), pointer.address());
            assertEquals(buffer.sizeBytes(), pointer.limit() * pointer.sizeof());
            assertEquals(pointer.limit(), pointer.capacity());
          });
    }
  }

  private void writing(DeviceBuffer buffer, Consumer<JavaCppInterop> block) {
    JavaCppInterop.run(ctx, List.of(), List.of(buffer), block);
  }
}
