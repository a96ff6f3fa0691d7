package io.ctxpool;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.management.GarbageCollectorMXBean;
import java.lang.management.ManagementFactory;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.BeforeEach;

/**
 * Gives each test a runtime of its own, with fault injection, on the back end that was asked for.
 */
abstract class RuntimeFixture {
  static final int MIB = 1 << 20;
  static final AcquireOptions FRESH = AcquireOptions.builder().freshOwner().build();

  /** Keeps a GPU open between tests, since opening one takes about a second. */
  private static GpuRuntime keeper;

  GpuRuntime gpu;
  private final List<GpuRuntime> opened = new CopyOnWriteArrayList<>();

  @BeforeAll
  static void keepTheGpuOpen() {
    if (keeper == null && onCuda()) {
      // The first to open takes the fixed addresses of named buffers, and leaves them free again.
      try (GpuRuntime first = GpuRuntime.open()) {
        first.device(0).allocate(DType.U8, 1).close();
        keeper = GpuRuntime.builder().set("jmx", "off").open();
        keeper.device(0).allocate(DType.U8, 1).close();
      }
    }
  }

  @BeforeEach
  void openTheRuntime() {
    gpu = open(oneDevice());
  }

  @AfterEach
  void closeTheRuntimes() {
    for (GpuRuntime runtime : opened) {
      try {
        Faults.heal(runtime.handle);
      } catch (IllegalStateException closed) {
        continue;
      }
      runtime.close();
    }
  }

  /** A further runtime, which is closed after the test. */
  GpuRuntime open(GpuRuntime.Builder builder) {
    GpuRuntime runtime = builder.open(/* faulty= */ true);
    opened.add(runtime);
    return runtime;
  }

  static GpuRuntime.Builder oneDevice() {
    return GpuRuntime.builder().devices(0);
  }

  static GpuRuntime.Builder hostDevices(int count) {
    return GpuRuntime.builder().backend(Backend.HOST).hostDevices(count);
  }

  static boolean onCuda() {
    return "cuda".equalsIgnoreCase(System.getenv("CTXPOOL_BACKEND"));
  }

  static AcquireOptions ownedBy(Object key) {
    return AcquireOptions.builder().owner(key).build();
  }

  static AcquireOptions freshWithin(Duration timeout) {
    return AcquireOptions.builder().freshOwner().timeout(timeout).build();
  }

  static int[] filled(int length, int value) {
    int[] values = new int[length];
    Arrays.fill(values, value);
    return values;
  }

  static int[] ints(Context ctx, DeviceBuffer buffer) {
    int[] values = new int[(int) buffer.elements()];
    ctx.download(buffer, values);
    return values;
  }

  static void assertWorks(Context ctx) {
    try (DeviceBuffer buffer = ctx.device().allocate(DType.I32, 3)) {
      ctx.upload(buffer, new int[] {7, -8, 9});
      assertArrayEquals(new int[] {7, -8, 9}, ints(ctx, buffer));
    }
  }

  /** The collections of the whole heap so far, which is the kind that System.gc() makes. */
  static long fullCollections() {
    List<GarbageCollectorMXBean> full =
        ManagementFactory.getGarbageCollectorMXBeans().stream()
            .filter(collector -> collector.getName().matches(".*(Old|MarkSweep).*"))
            .toList();
    assertTrue(full.size() == 1, "this JVM's collector does not count its full collections");
    return full.get(0).getCollectionCount();
  }
}
