package io.ctxpool;

import static io.ctxpool.Concurrently.await;
import static io.ctxpool.Concurrently.collectUntil;
import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Concurrently.onThread;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.RuntimeFixture.FRESH;
import static io.ctxpool.RuntimeFixture.MIB;
import static io.ctxpool.RuntimeFixture.assertWorks;
import static io.ctxpool.RuntimeFixture.filled;
import static io.ctxpool.RuntimeFixture.freshWithin;
import static io.ctxpool.RuntimeFixture.ints;
import static io.ctxpool.RuntimeFixture.ownedBy;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.logging.Level;
import java.util.logging.Logger;
import java.util.stream.Stream;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/**
 * Uses and misuses the library for ten minutes, or for the property {@code soak.seconds}. Each
 * thread pauses for {@code soak.pauseMicros} between operations.
 */
@Tag("soak")
class SoakTest {
  private static final int THREADS = 4;
  private static final int SAMPLES = 10;

  /** A device's streams for zero fills, each of which is a thread on the host back end. */
  private static final int LANES = 32;

  /** The most copy streams that a device keeps between checkpoints, likewise. */
  private static final int COPY_STREAMS = 32;

  /** The samples by which classes, compiled code and caches have settled. */
  private static final int WARM_UP = 2;

  @Test
  @Timeout(value = 365, unit = TimeUnit.DAYS) // The child has the real deadline.
  void heapNativeMemoryThreadsAndDescriptorsStayFlat(@TempDir Path folder) throws Exception {
    long seconds = Long.getLong("soak.seconds", 600);
    // With the heap resident and the JVM's own threads fixed from the start, any growth is ours.
    System.out.println(
        ChildJvm.of(Workload.class)
            .args(seconds, Long.getLong("soak.pauseMicros", 1000))
            .flags("-Xms64m", "-Xmx64m", "-XX:+AlwaysPreTouch", "-XX:+UseSerialGC")
            .flags("-XX:TieredStopAtLevel=1", "-XX:-UseDynamicNumberOfCompilerThreads")
            .property("soak.folder", folder)
            .env("MALLOC_ARENA_MAX", 2)
            // Left unset, glibc raises this, and then keeps freed blocks of many MiB in its arenas.
            .env("MALLOC_MMAP_THRESHOLD_", 128 * 1024)
            .deadline(Duration.ofSeconds(seconds + 300))
            .run());
  }

  record Sample(
      long operations,
      long heapKib,
      long residentKib,
      int otherThreads,
      int descriptors,
      int mappings) {}

  static final class Workload {
    private static final Path FOLDER = Path.of(System.getProperty("soak.folder", ""));
    private static final Logger LOG = Logger.getLogger("io.ctxpool");

    private final GpuRuntime gpu =
        GpuRuntime.builder()
            .hostDevices(2)
            .memoryLimit(16L * MIB)
            .spillTo(FOLDER)
            .hostMemoryLimit(8L * MIB)
            .open();
    private final ContextPool limited = gpu.limitedPool(2, THREADS + 2);
    private final ContextPool basic = gpu.basicPool(2);
    private final AtomicLong operations = new AtomicLong();

    public static void main(String[] args) throws Exception {
      LOG.setLevel(Level.SEVERE); // It leaks on purpose.
      Workload workload = new Workload();
      long period = TimeUnit.SECONDS.toNanos(Long.parseLong(args[0])) / SAMPLES;
      long start = System.nanoTime();
      List<Sample> samples = new ArrayList<>();
      while (samples.size() < SAMPLES) {
        do {
          workload.round(TimeUnit.MICROSECONDS.toNanos(Long.parseLong(args[1])));
        } while (System.nanoTime() - start < period * (samples.size() + 1));
        samples.add(workload.sample());
        System.out.println(samples.get(samples.size() - 1));
      }
      Sample warm = samples.get(WARM_UP - 1);
      Sample last = samples.get(SAMPLES - 1);
      assertTrue(last.heapKib <= warm.heapKib + 512, "the heap grew");
      assertTrue(last.residentKib <= warm.residentKib + 6 * 1024, "native memory grew");
      assertTrue(last.mappings <= warm.mappings + 64, "the number of mappings grew");
      assertTrue(last.otherThreads <= warm.otherThreads, "threads were left behind");
      assertTrue(last.descriptors <= warm.descriptors, "descriptors were left open");
    }

    private void round(long pauseNanos) throws Exception {
      long seed = operations.get();
      inParallel(
          THREADS,
          index -> {
            Random random = new Random(seed + index);
            for (int i = 0; i < 200; i++) {
              operate(random, operations.incrementAndGet());
              LockSupport.parkNanos(pauseNanos);
            }
          });
      // A leaked lease, and a whole runtime's life, cost too much to come as often as the rest.
      onThread("forgetful", () -> limited.acquire(FRESH).streamHandle());
      collectUntil("the leaked lease is back", () -> limited.stats().active() == 0);
      try (GpuRuntime other = GpuRuntime.open()) {
        assertWorks(other.basicPool(1).current());
      }
    }

    private void operate(Random random, long number) throws Exception {
      Device device = gpu.device(random.nextInt(gpu.devices().size()));
      int[] values = filled(1 + random.nextInt(20_000), (int) number);
      switch (random.nextInt(13)) {
        case 0 -> assertWorks(basic.current(device.index()));
        case 1 -> onThread("short-lived", () -> limited.current().streamHandle());
        case 2 -> device.allocate(DType.I32, values.length).slice(0, 1).address();
        case 3 -> {
          try (Lease ctx = limited.acquire(ownedBy("task " + number));
              Lease nested = limited.acquire(ownedBy("task " + number))) {
            assertWorks(nested);
            await(ctx.synchronizeAsync());
          }
        }
        case 4 -> {
          try (Scope scope = gpu.scope("tenant " + number);
              Lease ctx = limited.acquire(device.index())) {
            ctx.upload(scope.allocate("w", device.index(), DType.I32, values.length), values);
            assertArrayEquals(values, ints(ctx, scope.buffer("w")));
          }
        }
        case 5 -> {
          try (PinnedBuffer pinned = device.allocatePinned(4L * values.length);
              DeviceBuffer buffer = device.allocate(DType.I32, values.length);
              Lease ctx = basic.acquire(device.index())) {
            pinned.asByteBuffer().asIntBuffer().put(values);
            await(ctx.uploadAsync(buffer, pinned));
            assertArrayEquals(values, ints(ctx, buffer));
          }
        }
        case 6 -> contend();
        case 7 -> {
          assertThrows(IllegalArgumentException.class, () -> gpu.buffer("missing " + number));
          assertThrows(OutOfDeviceMemoryException.class, () -> device.allocate(DType.U8, 1L << 40));
        }
        case 8 -> {
          AcquireOptions reserving = AcquireOptions.builder().reserveBytes(MIB).build();
          try (Lease ctx = await(limited.acquireAsync(reserving))) {
            assertTrue(limited.dump().contains("holder"));
          }
        }
        case 9 -> multiply(device, (float) (number % 100));
        case 10 -> evictAndWake(device, number, values);
        case 11 -> checkpointAndRestore(device, number, values);
        default -> {
          try (DeviceBuffer from = device.allocate(DType.I32, values.length);
              DeviceBuffer to = gpu.device(0).allocateUninitialized(DType.I32, values.length);
              Lease ctx = limited.acquire(device.index())) {
            ctx.upload(from, values);
            ctx.copy(from, to);
            assertArrayEquals(values, ints(basic.current(0), to));
          }
        }
      }
    }

    private void multiply(Device device, float value) {
      try (Lease ctx = limited.acquire(device.index());
          DeviceBuffer a = device.allocate(DType.F32, 1, 2);
          DeviceBuffer b = device.allocate(DType.F32, 2, 1);
          DeviceBuffer c = device.allocate(DType.F32, 1, 1)) {
        float[] product = {0};
        ctx.upload(a, new float[] {value, 1});
        ctx.upload(b, new float[] {2, 3});
        ctx.blas().gemm(a, b, c);
        ctx.download(c, product);
        assertEquals(2 * value + 3, product[0]);
      }
    }

    /** Some are too large for the host, and go to disk. */
    private void evictAndWake(Device device, long number, int[] values) {
      try (Scope model =
          gpu.scope("model " + number, ScopeOptions.builder().evictable(true).build())) {
        DeviceBuffer weights = model.allocate("w", device.index(), DType.I32, values.length);
        model.allocateUninitialized(
            "bulk", device.index(), DType.U8, number % 50 == 0 ? 8L * MIB : 1);
        try (Lease ctx = limited.acquire(model)) {
          ctx.upload(weights, values);
        }
        model.evict();
        try (Lease ctx = limited.acquire(model)) {
          assertArrayEquals(values, ints(ctx, weights));
        }
      }
    }

    private void checkpointAndRestore(Device device, long number, int[] values) throws IOException {
      Path directory = FOLDER.resolve("job " + number);
      try (Scope job = gpu.scope("job " + number)) {
        DeviceBuffer state = job.allocate("w", device.index(), DType.I32, values.length);
        try (Lease ctx = limited.acquire(job)) {
          ctx.upload(state, values);
          job.checkpoint(directory);
          ctx.zero(state);
          job.restore(directory);
          assertArrayEquals(values, ints(ctx, state));
        }
      }
      try (Stream<Path> files = Files.walk(directory)) {
        files.sorted(Comparator.reverseOrder()).forEach(file -> file.toFile().delete());
      }
    }

    /** A pool's whole life, with a timeout, a cancellation and a hand-over. */
    private void contend() throws Exception {
      try (ContextPool pool =
          gpu.pool(PoolOptions.builder().limited(1, 1).affinity(Affinity.pinned(0)).build())) {
        CompletableFuture<Lease> next;
        try (Lease held = pool.acquire()) {
          assertThrows(PoolTimeoutException.class, () -> pool.acquire(freshWithin(Duration.ZERO)));
          assertTrue(pool.acquireAsync().cancel(false));
          next = pool.acquireAsync();
        }
        try (Lease ctx = await(next)) {
          assertWorks(ctx);
        }
      }
    }

    private Sample sample() throws IOException {
      collectUntil(
          "the leaked buffers are back",
          () -> gpu.devices().stream().allMatch(device -> device.usedBytes() == 0));
      assertEquals(0, limited.stats().active() + basic.stats().active());
      gpu.trim();
      int standing =
          3 + (gpu.backend() == Backend.HOST ? (LANES + COPY_STREAMS) * gpu.devices().size() : 0);
      until("only the standing threads are left", () -> ownThreads() <= standing);
      gpu.trim();
      System.gc();
      long heap = ManagementFactory.getMemoryMXBean().getHeapMemoryUsage().getUsed();
      long resident =
          Files.readAllLines(Path.of("/proc/self/status")).stream()
              .filter(line -> line.startsWith("VmRSS:"))
              .mapToLong(line -> Long.parseLong(line.replaceAll("\\D", "")))
              .sum();
      return new Sample(
          operations.get(),
          heap / 1024,
          resident,
          new File("/proc/self/task").list().length - (int) ownThreads(),
          new File("/proc/self/fd").list().length,
          Files.readAllLines(Path.of("/proc/self/maps")).size());
    }

    /**
     * The events, reclaim and upkeep threads stand, and on the host each kept stream's. Others end.
     */
    private static long ownThreads() {
      return Arrays.stream(new File("/proc/self/task").listFiles())
          .filter(task -> nameOf(task).startsWith("ctxpool"))
          .count();
    }

    private static String nameOf(File task) {
      try {
        return Files.readString(task.toPath().resolve("comm"));
      } catch (IOException ended) {
        return "";
      }
    }
  }
}
