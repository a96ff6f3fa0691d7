package io.ctxpool;

import static io.ctxpool.Concurrently.collectUntil;
import static io.ctxpool.Concurrently.onThread;
import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertLinesMatch;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.management.ManagementFactory;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import javax.management.JMException;
import javax.management.MBeanAttributeInfo;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import jdk.jfr.Recording;
import jdk.jfr.consumer.RecordedEvent;
import jdk.jfr.consumer.RecordingFile;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Seeing inside: figures, JMX, the dump and JFR. */
class MonitoringTest extends RuntimeFixture {
  private static final MBeanServer SERVER = ManagementFactory.getPlatformMBeanServer();

  @Test
  void aPoolsFiguresAreTheSameThroughTheApiAndJmx() throws Exception {
    ContextPool pool = gpu.pool(PoolOptions.builder().name("figures").limited(3, 3).build());
    onThread("dead", pool::current);
    List<Lease> held = List.of(pool.acquire(FRESH), pool.acquire(FRESH), pool.acquire(FRESH));
    assertThrows(PoolTimeoutException.class, () -> pool.acquire(0, Duration.ZERO));
    assertThrows(PoolTimeoutException.class, () -> pool.acquire(0, Duration.ZERO));
    held.get(0).close();
    assertEquals(
        "total=3, active=2, idle=1, waiting=0, acquired=4, reclaimed=1, timeouts=2",
        pool.stats().toString());
    Map<String, Long> expected = new HashMap<>(Map.of("Total", 3L, "Active", 2L, "Idle", 1L));
    expected.putAll(Map.of("Waiting", 0L, "Acquired", 4L, "Reclaimed", 1L, "Timeouts", 2L));
    assertEquals(expected, attributes(only(beans("type=Pool,name=figures,*"))));
    held.forEach(Lease::close);
  }

  @Test
  void memoryFiguresAreTheSameThroughTheApiAndJmx() throws Exception {
    Set<ObjectName> others = beans("type=Memory,*");
    Device device = open(oneDevice().memoryLimit(MIB)).device(0);
    device.allocate("w", DType.U8, 1000);
    try (DeviceBuffer anonymous = device.allocate(DType.U8, 30)) {
      long mapped = Faults.mappedBytes(device.runtime.handle, 0);
      assertEquals(
          "usedBytes=1030, namedBytes=1000, buffers=2, mappedBytes="
              + mapped
              + ", limitBytes="
              + MIB,
          device.memoryStats().toString());
      Set<ObjectName> added = beans("type=Memory,*");
      added.removeAll(others);
      Map<String, Long> expected = new HashMap<>(Map.of("UsedBytes", 1030L, "NamedBytes", 1000L));
      expected.putAll(Map.of("Buffers", 2L, "MappedBytes", mapped, "LimitBytes", (long) MIB));
      expected.put("RoomBytes", MIB - 1030L);
      assertEquals(expected, attributes(only(added)));
    }
  }

  @Test
  void residencyShowsInTheStatsInJmxAndInJfr(@TempDir Path folder) throws Exception {
    Set<ObjectName> others = beans("type=Residency,*");
    GpuRuntime runtime = open(oneDevice());
    Set<ObjectName> added = beans("type=Residency,*");
    added.removeAll(others);
    Scope model = runtime.scope("bert", ScopeOptions.builder().evictable(true).build());
    model.allocate("w", 0, DType.U8, 1024);
    ContextPool pool = runtime.limitedPool(1, 1);
    Path file = folder.resolve("events.jfr");
    try (Recording recording = new Recording()) {
      recording.enable("io.ctxpool.PoolWait").withThreshold(Duration.ZERO);
      recording.start();
      pool.acquire(model).close();
      model.evict();
      Faults.hold(runtime.handle, "copy");
      var miss = start("miss", () -> pool.acquire(model));
      until("it has queued", () -> Faults.calls(runtime.handle, "copy") == 2);
      Thread.sleep(20);
      Faults.heal(runtime.handle);
      miss.join().close();
      // Its future completes behind the events.
      model.evict();
      recording.dump(file);
    }
    Map<String, Object> figures = new HashMap<>(attributes(only(added)));
    assertTrue(
        (Long) figures.remove("WaitMillis") >= 20
            && model.residencyStats().waitTime().toMillis() >= 20);
    figures.values().removeIf(figure -> figure.equals(0L));
    assertEquals(
        Map.of(
            "Hits",
            1L,
            "Misses",
            1L,
            "Wakes",
            1L,
            "Evictions",
            2L,
            "CopiedBytes",
            1024L,
            "HostScopes",
            1L,
            "HostBytes",
            1024L),
        figures);
    assertMentions(
        SERVER.invoke(only(added), "dump", null, null).toString(),
        "scope \"bert\": device=0, host=1, disk=0, hits=1, misses=1");
    List<RecordedEvent> events = RecordingFile.readAllEvents(file);
    assertEquals(
        Set.of("bert DEVICE HOST 1024", "bert HOST DEVICE 1024"),
        ofType(events, "io.ctxpool.Residency").stream()
            .map(
                e ->
                    String.join(
                        " ",
                        e.getString("scope"),
                        e.getString("from"),
                        e.getString("to"),
                        "" + e.getLong("bytes")))
            .collect(Collectors.toSet()));
    assertEquals("bert", only(ofType(events, "io.ctxpool.PoolWait")).getString("scopes"));
  }

  @Test
  void beansComeAndGoWithTheirPoolsAndRuntimeWhateverTheirNames() throws Exception {
    Set<ObjectName> before = beans("*");
    GpuRuntime runtime = open(oneDevice());
    PoolOptions awkward = PoolOptions.builder().name("a,b=\"*\":\n").build();
    ContextPool first = runtime.pool(awkward);
    runtime.pool(awkward);
    assertEquals(before.size() + 5, beans("*").size());
    first.close();
    assertEquals(before.size() + 4, beans("*").size());
    runtime.close();
    open(oneDevice().set("jmx", "off")).basicPool(1);
    assertEquals(before, beans("*"));
  }

  @Test
  void theDumpListsHoldersAndWaiters() throws Exception {
    ContextPool pool = gpu.pool(PoolOptions.builder().name("dumped").limited(2, 2).build());
    Thread.currentThread().setName("binder");
    pool.current();
    AcquireOptions task = AcquireOptions.builder().owner("task 7").scope(gpu.scope("a")).build();
    try (Lease held = pool.acquire(task)) {
      start("latecomer", pool::current);
      until("it has queued", () -> pool.stats().waiting() == 1);
      Object overJmx = SERVER.invoke(only(beans("name=dumped,*")), "dump", null, null);
      for (String dump : List.of(pool.dump(), overJmx.toString())) {
        assertLinesMatch(
            List.of(
                "  holder \"binder\" on device 0 for [\\d.]+ s \\(bound by current\\(\\)\\)",
                "  holder \"task 7\" on device 0 for [\\d.]+ s \\(scope \"a\"\\)",
                "  waiter \"latecomer\" on device 0 for .*",
                "pool \"dumped\": total=2, active=2, idle=0, waiting=1, reclaimed=0"),
            dump.lines().sorted().toList());
      }
    }
  }

  @Test
  void waitsAndReclaimsAreJfrEvents(@TempDir Path folder) throws Exception {
    ContextPool pool = gpu.pool(PoolOptions.builder().name("recorded").limited(1, 1).build());
    Path file = folder.resolve("events.jfr");
    try (Logs logs = new Logs();
        Recording recording = new Recording()) {
      recording.start();
      onThread("dead", pool::current);
      try (Lease held = pool.acquire(FRESH)) {
        assertThrows(PoolTimeoutException.class, () -> pool.acquire(0, Duration.ofMillis(5)));
      }
      onThread("forgetful", () -> pool.acquire().device().allocate(DType.U8, 123).sizeBytes());
      collectUntil(
          "both are reported",
          () -> logs.find("leaked lease").isPresent() && logs.find("123 bytes").isPresent());
      recording.dump(file);
    }
    List<RecordedEvent> events = RecordingFile.readAllEvents(file);
    RecordedEvent wait = only(ofType(events, "io.ctxpool.PoolWait"));
    assertEquals("recorded", wait.getString("pool"));
    assertFalse(wait.getBoolean("acquired"));
    assertTrue(wait.getDuration().toMillis() >= 4);
    assertEquals(
        Set.of("dead thread/dead/0", "lease/forgetful/0", "buffer//123"),
        ofType(events, "io.ctxpool.Reclaim").stream()
            .map(e -> e.getString("kind") + "/" + e.getString("holder") + "/" + e.getLong("bytes"))
            .collect(Collectors.toSet()));
  }

  private static Set<RecordedEvent> ofType(List<RecordedEvent> events, String type) {
    return events.stream()
        .filter(event -> event.getEventType().getName().equals(type))
        .collect(Collectors.toSet());
  }

  private static Set<ObjectName> beans(String keys) throws JMException {
    return new HashSet<>(SERVER.queryNames(new ObjectName("io.ctxpool:" + keys), null));
  }

  private static <T> T only(Set<T> found) {
    assertEquals(1, found.size(), found::toString);
    return found.iterator().next();
  }

  private static Map<String, Object> attributes(ObjectName bean) throws JMException {
    Map<String, Object> values = new HashMap<>();
    for (MBeanAttributeInfo attribute : SERVER.getMBeanInfo(bean).getAttributes()) {
      values.put(attribute.getName(), SERVER.getAttribute(bean, attribute.getName()));
    }
    return values;
  }
}
