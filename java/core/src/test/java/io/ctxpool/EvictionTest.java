package io.ctxpool;

import static io.ctxpool.Concurrently.await;
import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Evictable scopes as Java meets them: its waits, its exceptions and its collector. */
class EvictionTest extends RuntimeFixture {
  private static final ScopeOptions EVICTABLE = ScopeOptions.builder().evictable(true).build();
  private static final int WORDS = MIB / 4;

  private ContextPool pool;

  private void holding(int models, GpuRuntime.Builder builder) {
    gpu = open(builder.memoryLimit(models * MIB + MIB / 2));
    pool = gpu.limitedPool(8, 8);
  }

  private Scope model(String name, int value) {
    Scope model = gpu.scope(name, EVICTABLE);
    DeviceBuffer weights = model.allocate("w", 0, DType.I32, WORDS);
    try (Lease ctx = pool.acquire(model)) {
      ctx.upload(weights, filled(WORDS, value));
    }
    return model;
  }

  private static int serve(Context ctx, Scope model) {
    try (DeviceBuffer scratch = ctx.device().allocate(DType.I32, 16)) {
      ctx.copy(model.buffer("w").slice(WORDS - 16, 16), scratch);
      return ints(ctx, scratch)[15];
    }
  }

  @Test
  void twelveModelsAreServedFromRoomForFourWithNoFailureAndNoCollection(@TempDir Path folder)
      throws Exception {
    holding(4, oneDevice());
    List<Scope> models = new ArrayList<>();
    for (int i = 0; i < 12; i++) {
      try (Scope source = model("source", i)) {
        source.export(folder.resolve("m" + i));
      }
      models.add(gpu.scope("m" + i, EVICTABLE));
    }
    long collections = fullCollections();
    inParallel(12, i -> models.get(i).load(folder.resolve("m" + i), 0));
    inParallel(
        32,
        thread -> {
          Random random = new Random(thread);
          for (int request = 0; request < 40; request++) {
            int id = random.nextInt(10) < 8 ? random.nextInt(3) : random.nextInt(12);
            // Half of the threads do not say which model they will use.
            try (Lease ctx = thread % 2 == 0 ? pool.acquire(models.get(id)) : pool.acquire()) {
              assertEquals(id, serve(ctx, models.get(id)));
            }
          }
        });
    assertEquals(collections, fullCollections());
    ResidencyStats stats = gpu.residencyStats();
    assertEquals(12L * MIB, gpu.sizeBytes());
    assertEquals(12, stats.scopes(Residency.DEVICE) + stats.scopes(Residency.HOST));
    assertTrue(stats.wakes() > 12 && stats.copiedBytes() <= 12L * MIB, stats.toString());
  }

  @Test
  void scopesAreListedWithTheirSizesAndTheRoomThatIsLeft() {
    holding(2, oneDevice());
    Scope model = model("models/a", 1);
    gpu.scope("plain").allocate("x", 0, DType.U8, 1024);
    assertEquals(List.of("models/a", "plain"), List.copyOf(gpu.scopes().keySet()));
    assertEquals(MIB, gpu.scope("models").scopes().get("a").sizeBytes());
    assertEquals(MIB + MIB / 2 - 1024, gpu.device(0).memoryStats().roomBytes());
    model.evict();
    assertEquals(Residency.HOST, gpu.scope("models/a").residency());
    assertEquals(MIB, model.sizeBytes());
    try (Lease ctx = pool.acquire(AcquireOptions.builder().reserveBytes(MIB).build())) {
      assertEquals(MIB + MIB / 2 - 1024, gpu.device(0).memoryStats().roomBytes());
    }
    assertFails(
        IllegalArgumentException.class,
        () -> gpu.scope("plain", EVICTABLE),
        "\"plain\" is open already");
    assertFails(IllegalStateException.class, gpu.scope("plain")::evict, "not evictable");
  }

  @Test
  void aPinnedScopeNeverLeavesAndWhatCannotFitBesideItFailsAtOnce() throws Exception {
    holding(1, oneDevice());
    Scope first = model("first", 1);
    Scope second = model("second", 2);
    first.pin();
    assertFails(IllegalStateException.class, first::evict, "pinned");
    assertFails(
        OutOfDeviceMemoryException.class,
        () -> pool.acquire(second),
        "cannot wake scope \"second\"");
    assertFails(
        OutOfDeviceMemoryException.class, () -> serve(pool.current(), second), "cannot wake");
    first.unpin();
    await(second.prefetch());
    assertEquals(
        List.of(Residency.HOST, Residency.DEVICE), List.of(first.residency(), second.residency()));
    AcquireOptions both = AcquireOptions.builder().scopes(first, second).build();
    assertFails(OutOfDeviceMemoryException.class, () -> pool.acquire(both), "can never hold");
  }

  @Test
  void aWaitForRoomEndsAtItsTimeoutOrAnInterruptAndLeavesNothingBehind() throws Exception {
    holding(1, oneDevice());
    Scope away = model("away", 1);
    Scope busy = model("busy", 2);
    try (Lease held = await(pool.acquireAsync(AcquireOptions.builder().scope(busy).build()))) {
      AcquireOptions brief =
          AcquireOptions.builder().scope(away).timeout(Duration.ofMillis(30)).build();
      assertFails(
          PoolTimeoutException.class,
          () -> pool.acquire(brief),
          "scope \"away\" did not reach the device");
      var caller =
          start(
              "caller", () -> assertThrows(GpuException.class, () -> serve(pool.current(), away)));
      AcquireOptions another = AcquireOptions.builder().scope(busy).freshOwner().build();
      until(
          "the busy scope is draining",
          () -> pool.tryAcquire(another).map(EvictionTest::closed).isEmpty());
      caller.thread().interrupt();
      assertMentions(caller.join().getMessage(), "interrupted");
      until(
          "it takes leases again",
          () -> pool.tryAcquire(another).map(EvictionTest::closed).isPresent());
    }
    assertEquals(Residency.HOST, away.residency());
  }

  private static Lease closed(Lease lease) {
    lease.close();
    return lease;
  }

  @Test
  void aModelIsReplacedUnderLoad() throws Exception {
    holding(2, oneDevice());
    AtomicReference<Scope> current = new AtomicReference<>(model("v0", 0));
    inParallel(
        7,
        thread -> {
          for (int round = 1; thread == 0 && round <= 30; round++) {
            current.getAndSet(model("v" + round, round)).close();
          }
          for (int seen = 0; thread > 0 && seen < 30; ) {
            Scope model = current.get();
            Lease ctx;
            try {
              ctx = pool.acquire(model);
            } catch (IllegalStateException closed) {
              assertFalse(model == current.get());
              continue;
            }
            try (ctx) {
              seen = serve(ctx, model);
              assertEquals(model.name(), "v" + seen);
            }
          }
        });
    assertEquals(MIB, gpu.device(0).usedBytes());
  }

  @Test
  void tasksWakeTheScopeThatTheyName() throws Exception {
    holding(2, oneDevice());
    List<Scope> models = IntStream.range(0, 5).mapToObj(i -> model("m" + i, i)).toList();
    List<CompletableFuture<Integer>> answers = new ArrayList<>();
    for (int i = 0; i < 50; i++) {
      Scope model = models.get(i % 5);
      Task<Integer> task =
          Task.of(ctx -> model.residency() == Residency.DEVICE ? serve(ctx, model) : -1);
      answers.add(gpu.coordinator().submitTask(task.scope(model)));
    }
    for (int i = 0; i < 50; i++) {
      assertEquals(i % 5, await(answers.get(i)));
    }
  }

  @Test
  void aLeaseGoesToItsScopesDevice() {
    gpu = open(hostDevices(3));
    pool = gpu.limitedPool(1, 1);
    Scope model = gpu.scope("model", EVICTABLE);
    model.allocate("w", 2, DType.I32, 4);
    gpu.scope("plain").allocate("w", 1, DType.I32, 4);
    model.evict();
    try (Lease woken = pool.acquire(model);
        Lease again = pool.acquire(AcquireOptions.builder().scope(model).build());
        Lease plain = pool.acquire(gpu.scope("plain"))) {
      assertEquals(
          List.of(2, 2, 1), Stream.of(woken, again, plain).map(it -> it.device().index()).toList());
    }
  }

  @Test
  void aKilledProcessesSpillFilesAreClearedByTheNextAndALiveOnesAreNot(@TempDir Path folder)
      throws Exception {
    Files.writeString(folder.resolve("notes.spill"), "not ours");
    try (ChildJvm child = ChildJvm.of(Spiller.class).args(folder).start()) {
      child.awaitLine("DISK");
      open(oneDevice().spillTo(folder)).close();
      assertEquals(2, files(folder));
      child.kill();
    }
    holding(1, oneDevice().spillTo(folder).hostMemoryLimit(0));
    assertEquals(1, files(folder));
    Scope model = model("model", 7);
    model.evict();
    assertEquals(2, files(folder));
    assertArrayEquals(filled(WORDS, 7), ints(pool.current(), model.buffer("w")));
    gpu.close();
    try (Stream<Path> left = Files.list(folder)) {
      assertEquals(List.of(folder.resolve("notes.spill")), left.toList());
    }
    assertFails(
        IllegalArgumentException.class,
        oneDevice().spillTo(Path.of("~/spill"))::open,
        "spillTo",
        "~");
    assertFails(
        IllegalArgumentException.class,
        oneDevice().set("spillTo", "s3://bucket/spill")::open,
        "local folder");
  }

  @Test
  void aReservationThatTimesOutSaysWhyAnIdleModelDidNotLeave() {
    CompletableFuture<Long> pressure = new CompletableFuture<>();
    holding(1, oneDevice().hostMemoryLimit(0).onMemoryPressure((d, n) -> pressure.complete(n)));
    Scope model = model("model", 7);
    AcquireOptions request =
        AcquireOptions.builder().reserveBytes(MIB).timeout(Duration.ofSeconds(1)).build();
    assertFails(
        PoolTimeoutException.class,
        () -> pool.acquire(request),
        "\"model\" cannot leave the device",
        "host memory");
    assertEquals(Residency.DEVICE, model.residency());
    Concurrently.until("the application is asked for room", pressure::isDone);
  }

  private static long files(Path folder) throws Exception {
    try (Stream<Path> all = Files.walk(folder)) {
      return all.filter(Files::isRegularFile).count();
    }
  }

  static final class Spiller {
    public static void main(String[] args) throws Exception {
      GpuRuntime gpu = GpuRuntime.builder().spillTo(Path.of(args[0])).hostMemoryLimit(0).open();
      Scope model = gpu.scope("model", ScopeOptions.builder().evictable(true).build());
      model.allocate("w", 0, DType.U8, 1000);
      model.evict();
      System.out.println(model.residency());
      System.in.read();
    }
  }
}
