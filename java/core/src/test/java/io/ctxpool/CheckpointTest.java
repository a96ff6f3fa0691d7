package io.ctxpool;

import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.IntStream;
import jdk.jfr.consumer.RecordedEvent;
import jdk.jfr.consumer.RecordingStream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class CheckpointTest {
  /** A step count, as an application would keep one. */
  static final class Steps implements Checkpointable {
    volatile long count;

    @Override
    public byte[] save() {
      return ByteBuffer.allocate(8).putLong(count).array();
    }

    @Override
    public void restore(byte[] state) {
      count = ByteBuffer.wrap(state).getLong();
    }
  }

  private record Running(Runnable code) implements Checkpointable {
    @Override
    public byte[] save() {
      code.run();
      return new byte[0];
    }

    @Override
    public void restore(byte[] state) {
      code.run();
    }
  }

  @TempDir Path dir;

  private final GpuRuntime gpu = GpuRuntime.open();
  private final ContextPool pool = gpu.limitedPool(2, 2);

  @AfterEach
  void close() {
    gpu.close();
  }

  private DeviceBuffer put(String name, int... values) {
    DeviceBuffer buffer = gpu.getOrAllocate(name, 0, DType.I32, values.length);
    try (Lease ctx = pool.acquire(0)) {
      ctx.upload(buffer, values);
    }
    return buffer;
  }

  private int[] read(DeviceBuffer buffer) {
    int[] values = new int[(int) buffer.shape()[0]];
    try (Lease ctx = pool.acquire(0)) {
      ctx.download(buffer, values);
    }
    return values;
  }

  @Test
  void aRollbackKeepsHandlesValidAndBringsStateBack() {
    Steps steps = new Steps();
    gpu.register("steps", steps);
    assertEquals(Optional.empty(), gpu.restoreIfPresent(dir));
    assertFails(CheckpointException.class, () -> gpu.restore(dir), "no checkpoint");
    DeviceBuffer weights = put("层/w", 1, 2, 3);
    steps.count = 7;
    CheckpointResult saved = gpu.checkpoint(dir);
    assertEquals(
        List.of(1L, 1L, 12L, 12L),
        List.of(saved.generation(), saved.buffers(), saved.bytes(), saved.bytesWritten()));
    assertTrue(Files.exists(saved.path().resolve("manifest.json")));
    assertTrue(saved.stall().compareTo(saved.elapsed()) < 0);

    put("层/w", 4, 5, 6);
    steps.count = 8;
    RestoreResult restored = gpu.restoreIfPresent(dir).orElseThrow();
    assertArrayEquals(new int[] {1, 2, 3}, read(weights));
    assertEquals(
        List.of(7L, 1L, 12L), List.of(steps.count, restored.generation(), restored.bytes()));
    assertTrue(restored.addressesKept());
    assertEquals(0, gpu.checkpoint(dir).bytesWritten());

    Scope copy = gpu.scope("copy");
    assertEquals(List.of("层/w"), copy.restore(dir).relocated());
    Steps late = new Steps();
    copy.register("steps", late);
    assertEquals(7, late.count);
    assertTrue(copy.unregister("steps"));
  }

  @Test
  void anAsynchronousCheckpointHoldsTheMomentOfItsCallInEveryTier() {
    CheckpointOptions.Builder options = CheckpointOptions.builder();
    Map<SnapshotTier, CheckpointOptions> tiers =
        Map.of(
            SnapshotTier.DEVICE, options.build(),
            SnapshotTier.PINNED, options.deviceSnapshotLimit(0).build(),
            SnapshotTier.WRITE_THROUGH, options.pinnedSnapshotLimit(0).build());
    gpu.reservePinned(1 << 20);
    Random random = new Random(1);
    tiers.forEach(
        (tier, chosen) -> {
          int[] values = random.ints(100_000).toArray();
          DeviceBuffer buffer = put("w", values);
          CompletableFuture<CheckpointResult> durable = gpu.checkpointAsync(dir, chosen);
          put("w", new int[values.length]);
          assertEquals(tier, durable.join().tier());
          gpu.restore(dir);
          assertArrayEquals(values, read(buffer));
        });
  }

  @Test
  void closingFinishesACheckpointThatIsBeingWritten() {
    put("w", new int[1 << 20]);
    CompletableFuture<CheckpointResult> durable = gpu.checkpointAsync(dir);
    gpu.close();
    assertTrue(durable.isDone());
    Checkpoints.verify(dir, durable.join().generation());
  }

  @Test
  void aWriteThatFailsFailsTheFuture() throws Exception {
    // Takes the new generation's name while the snapshot is being taken.
    gpu.register(
        "state", new Running(() -> assertTrue(dir.resolve("gen-00000001/x").toFile().mkdirs())));
    CompletableFuture<CheckpointResult> durable = gpu.checkpointAsync(dir);
    assertInstanceOf(
        CheckpointException.class,
        assertThrows(CompletionException.class, durable::join).getCause());
  }

  @Test
  void callbacksRunOnTheAskingThreadAndMayUseTheDeviceButNotAskForACut() {
    Thread asker = Thread.currentThread();
    gpu.register(
        "state",
        new Running(
            () -> {
              assertSame(asker, Thread.currentThread());
              put("late", 9);
              assertFails(IllegalStateException.class, () -> gpu.checkpoint(dir), "callback");
              assertFails(IllegalStateException.class, gpu::close, "callback");
            }));
    try (Lease held = pool.acquire()) {
      assertEquals(1, gpu.checkpoint(dir).buffers());
      assertEquals(1, gpu.restore(dir).buffers());
      held.synchronize();
    }
  }

  @Test
  void whatACallbackThrowsIsTheCauseAndAHalfDoneRestoreBlocksCheckpoints() {
    RuntimeException unwell = new IllegalStateException("unwell");
    AtomicBoolean broken = new AtomicBoolean();
    gpu.register(
        "state",
        new Running(
            () -> {
              if (broken.get()) {
                throw unwell;
              }
            }));
    gpu.checkpoint(dir);
    broken.set(true);
    assertSame(
        unwell,
        assertFails(CheckpointException.class, () -> gpu.restore(dir), "unwell").getCause());
    broken.set(false);
    assertFails(CheckpointException.class, () -> gpu.checkpoint(dir), "until a restore succeeds");
    gpu.restore(dir);
    assertEquals(2, gpu.checkpoint(dir).generation());
  }

  @Test
  void aCutThatIsHeldUpTimesOutNamingTheHolderOrIsInterrupted() throws Exception {
    CompletableFuture<Lease> lease = new CompletableFuture<>();
    new Thread(() -> lease.complete(pool.acquire()), "dawdler").start();
    Lease held = lease.join();
    CheckpointOptions hasty = CheckpointOptions.builder().timeout(Duration.ofMillis(20)).build();
    assertFails(CheckpointException.class, () -> gpu.checkpoint(dir, hasty), "dawdler");
    Thread.currentThread().interrupt();
    assertFails(GpuException.class, () -> gpu.checkpoint(dir), "interrupted");
    assertTrue(Thread.interrupted());
    held.close();
    assertEquals(1, gpu.checkpoint(dir).generation());
  }

  @Test
  void generationsAreListedKeptVerifiedAndRestoredByNumber() throws Exception {
    for (int step = 1; step <= 4; step++) {
      put("w", step);
      gpu.checkpoint(dir, CheckpointOptions.builder().keep(step == 1).build());
    }
    Checkpoints.keep(dir, 3, true);
    List<Generation> found = Checkpoints.generations(dir);
    assertEquals(List.of(1L, 3L, 4L), found.stream().map(Generation::number).toList());
    assertEquals(List.of(true, true, false), found.stream().map(Generation::kept).toList());
    assertTrue(Duration.between(found.get(2).created(), Instant.now()).abs().toMinutes() < 5);

    Checkpoints.verify(dir);
    String shard = "shard-00000004-00000.safetensors";
    Files.delete(found.get(2).path().resolve(shard));
    assertFails(CheckpointException.class, () -> Checkpoints.verify(dir), shard);
    assertFails(CheckpointException.class, () -> gpu.restoreIfPresent(dir), shard);
    Checkpoints.verify(dir, 1);
    gpu.restore(dir, RestoreOptions.builder().generation(1).stagingLimit(0).build());
    assertArrayEquals(new int[] {1}, read(gpu.buffer("w")));

    Scope blank = gpu.scope("blank");
    assertFails(CheckpointException.class, () -> blank.checkpoint(dir), "neither wrote");
    blank.checkpoint(dir, CheckpointOptions.builder().overwrite(true).retain(1).build());
    assertEquals(
        List.of(1L, 3L, 5L),
        Checkpoints.generations(dir).stream().map(Generation::number).toList());
  }

  @Test
  void buffersGoToTheDeviceThatTheyAreMappedTo() {
    put("w", 1);
    gpu.checkpoint(dir);
    try (GpuRuntime two = GpuRuntime.builder().backend(Backend.HOST).hostDevices(2).open()) {
      assertFalse(
          two.restore(dir, RestoreOptions.builder().mapDevice(0, 1).build()).addressesKept());
      assertEquals(4, two.device(1).usedBytes());
    }
  }

  @Test
  void progressReachesTheTotalAndAListenerCannotSpoilTheCheckpoint() {
    put("w", new int[1 << 20]);
    List<Long> left = new CopyOnWriteArrayList<>();
    ProgressListener listener =
        progress -> {
          left.add(progress.totalBytes() - progress.doneBytes());
          gpu.checkpoint(dir);
        };
    gpu.checkpointAsync(dir, CheckpointOptions.builder().progress(listener).build()).join();
    gpu.restore(dir, RestoreOptions.builder().progress(listener).build());
    assertEquals(List.of(2L << 20, 0L, 2L << 20, 0L), left);
    assertEquals(1, Checkpoints.generations(dir).size());
  }

  @Test
  void periodicCheckpointsCallBackOnADaemonUntilClosedAndReachFlightRecorder() throws Exception {
    List<Boolean> daemon = new CopyOnWriteArrayList<>();
    gpu.register(
        "state",
        new Running(
            () -> {
              put("w", 5);
              daemon.add(Thread.currentThread().isDaemon());
            }));
    CompletableFuture<RecordedEvent> event = new CompletableFuture<>();
    try (RecordingStream recording = new RecordingStream()) {
      recording.enable("io.ctxpool.Checkpoint");
      recording.onEvent("io.ctxpool.Checkpoint", event::complete);
      recording.setReuse(false);
      recording.startAsync();
      PeriodicCheckpoints periodic = gpu.checkpointEvery(dir, Duration.ofMillis(5));
      until(
          "a second checkpoint is taken",
          () -> periodic.latest().map(CheckpointResult::generation).orElse(0L) >= 2);
      periodic.close();
      int calls = daemon.size();
      assertEquals(4, event.join().getLong("bytes"));
      assertEquals(calls, daemon.size());
    }
    assertFalse(daemon.contains(false));
  }

  @Test
  void aCompressedCheckpointIsSmallerAndRestores() {
    int[] values = IntStream.range(0, 10_000).toArray();
    DeviceBuffer buffer = put("w", values);
    CheckpointResult saved =
        gpu.checkpoint(dir, CheckpointOptions.builder().compress(true).build());
    assertTrue(saved.bytesWritten() < saved.bytes() / 2, saved.toString());
    buffer.close();
    gpu.restore(dir);
    assertArrayEquals(values, read(gpu.buffer("w")));
  }

  @Test
  void anExportLoadsIntoAnotherScope() {
    put("a/layer.0", 1, 2);
    put("b", 3);
    Path file = dir.resolve("model.safetensors");
    gpu.scope("a").export(file);
    Map<String, DeviceBuffer> loaded = gpu.scope("c").load(dir, 0);
    assertEquals(List.of("layer.0"), List.copyOf(loaded.keySet()));
    assertArrayEquals(new int[] {1, 2}, read(gpu.buffer("c/layer.0")));
    assertFails(CheckpointException.class, () -> gpu.load(dir.resolve("missing"), 0), "missing");
    assertFails(IllegalArgumentException.class, () -> gpu.load(file, -1), "negative");
  }

  @Test
  void aLoadTakesChosenTensorsAsAnotherType() {
    DeviceBuffer floats = gpu.allocate("a/encoder.w", 0, DType.F32, 2);
    try (Lease ctx = pool.acquire()) {
      ctx.upload(floats, new float[] {1f, -2.5f});
    }
    put("a/encoder.steps", 7);
    put("a/head", 3);
    gpu.scope("a").export(dir.resolve("model.safetensors"));
    List<Long> totals = new CopyOnWriteArrayList<>();
    LoadOptions.Builder options =
        LoadOptions.builder()
            .tensors("encoder.*")
            .floatsAs(DType.BF16)
            .progress(it -> totals.add(it.totalBytes()));
    Map<String, DeviceBuffer> loaded = gpu.scope("c").load(dir, 0, options.build());
    assertEquals(List.of("encoder.steps", "encoder.w"), List.copyOf(loaded.keySet()));
    assertArrayEquals(new int[] {7}, read(loaded.get("encoder.steps")));
    short[] bits = new short[2];
    try (Lease ctx = pool.acquire()) {
      ctx.download(loaded.get("encoder.w"), bits);
    }
    assertArrayEquals(new short[] {0x3f80, (short) 0xc020}, bits);
    assertEquals(8, totals.get(0));

    LoadOptions slip = options.tensors("encoder").build();
    assertFails(CheckpointException.class, () -> gpu.load(dir, 0, slip), "encoder.steps");
    LoadOptions integers = options.floatsAs(DType.I8).build();
    assertFails(IllegalArgumentException.class, () -> gpu.load(dir, 0, integers), "not I8");
    assertFails(IllegalArgumentException.class, options::tensors, "empty");
  }

  @Test
  void callersWaitWhileSuspendedOrResumeOnDemand() throws Exception {
    DeviceBuffer buffer = put("w", 1, 2);
    gpu.suspend(SuspendLevel.MEMORY);
    assertEquals(Optional.of(SuspendLevel.MEMORY), gpu.suspendLevel());
    CompletableFuture<int[]> reader = new CompletableFuture<>();
    CountDownLatch started = new CountDownLatch(1);
    new Thread(
            () -> {
              started.countDown();
              reader.complete(read(buffer));
            })
        .start();
    started.await();
    assertEquals(8, gpu.checkpoint(dir).bytes());
    assertFalse(reader.isDone());
    gpu.resume();
    assertArrayEquals(new int[] {1, 2}, reader.join());

    gpu.suspend(SuspendLevel.MEMORY, SuspendOptions.builder().resumeOnDemand(true).build());
    assertArrayEquals(new int[] {1, 2}, read(buffer));
    assertEquals(Optional.empty(), gpu.suspendLevel());
  }

  @Test
  void anIdleRuntimeSuspendsItselfAndWakesForAnAllocation() throws Exception {
    try (GpuRuntime idle =
        GpuRuntime.builder().suspendWhenIdle(SuspendLevel.MEMORY, Duration.ofMillis(10)).open()) {
      for (String name : List.of("a", "b")) {
        idle.allocate(name, 0, DType.F32, 4);
        until("the idle runtime is suspended", () -> idle.suspendLevel().isPresent());
      }
      assertEquals(2, idle.buffers().size());
    }
  }

  @Test
  void aLeakedLeaseDoesNotKeepAnIdleRuntimeOnTheDevice() throws Exception {
    try (GpuRuntime idle =
            GpuRuntime.builder()
                .suspendWhenIdle(SuspendLevel.MEMORY, Duration.ofMillis(10))
                .open();
        ContextPool leaky = idle.limitedPool(1, 1)) {
      leaky.acquire(0).synchronize();
      until("the idle runtime is suspended", () -> idle.suspendLevel().isPresent());
      assertEquals(1, leaky.stats().reclaimed());
    }
  }

  @Test
  void badArgumentsAreNamed() {
    assertFails(
        IllegalArgumentException.class, () -> CheckpointOptions.builder().retain(0), "at least 1");
    assertFails(IllegalArgumentException.class, () -> gpu.checkpoint(Path.of("")), "empty");
    assertFails(
        IllegalArgumentException.class,
        () -> gpu.checkpointEvery(dir, Duration.ZERO),
        "above zero");
    gpu.register("steps", new Steps());
    assertFails(
        IllegalArgumentException.class, () -> gpu.register("steps", new Steps()), "already");
    gpu.close();
    assertFails(IllegalStateException.class, () -> gpu.checkpoint(dir), "closed");
  }
}
