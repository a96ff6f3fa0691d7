package io.ctxpool;

import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import java.util.Map;
import java.util.logging.Level;
import java.util.logging.LogRecord;
import org.junit.jupiter.api.Test;

class SettingsTest extends RuntimeFixture {
  @Test
  void theRuntimeIsOnTheBackEndThatWasAskedFor() {
    assertEquals(onCuda() ? Backend.CUDA : Backend.HOST, gpu.backend());
    assertEquals(Backend.HOST, open(oneDevice().set(" Backend", " hOsT ")).backend());
  }

  @Test
  void sizesAreReadAsPeopleTypeThem() {
    for (String typed : List.of("512m", "512MB", " 512 MiB ", "0.5G", "\"512M\"\r", "536870912")) {
      GpuRuntime runtime = open(hostDevices(1).set("memory-limit", typed));
      assertEquals(512L * MIB, runtime.device(0).memoryStats().limitBytes(), typed);
    }
  }

  @Test
  void timeoutsBecomeThePoolsDefaults() {
    GpuRuntime runtime = open(oneDevice().set("acquireTimeout", " 5 MS").set("IDLE_TIMEOUT", "0"));
    ContextPool pool = runtime.limitedPool(0, 1);
    try (Lease held = pool.acquire(FRESH)) {
      assertEquals(5_000_000, pool.timeoutNanos);
      assertFails(PoolTimeoutException.class, pool::acquire, "timed out");
    }
    until("the idle context is dropped", () -> pool.stats().total() == 0);
  }

  @Test
  void aBadValueIsNamed() {
    Map.of("memoryLimit", "lots", "acquireTimeout", "30", "backend", "rocm", "jmx", "maybe")
        .forEach((key, value) -> refused(oneDevice().set(key, value), key, "\"" + value + "\""));
    refused(oneDevice().memoryLimit(0), "memoryLimit", "more than 0");
    refused(oneDevice().memoryLimit(-1), "memoryLimit", "-1");
    refused(hostDevices(0), "not 0");
    refused(hostDevices(2).devices(2), "2");
    refused(hostDevices(2).devices(1, 1), "1");
    refused(hostDevices(2).devices(), "devices");
  }

  @Test
  void anUnknownKeyIsNamedBesideTheKnownOnes() {
    refused(oneDevice().set("memLimit", "1g"), "memLimit", "memoryLimit");
    System.setProperty("ctxpool.timout", "1s");
    try {
      refused(oneDevice(), "ctxpool.timout", "acquireTimeout");
    } finally {
      System.clearProperty("ctxpool.timout");
    }
  }

  @Test
  void theBuilderBeatsPropertiesWhichBeatVariablesAndAStrayVariableIsLogged() throws Exception {
    ChildJvm.of(Configured.class)
        .env("ctxpool_host_devices", 3)
        .env("CTXPOOL_MEMORY_LIMIT", "1m")
        .env("CTXPOOL_MEMORY_LIMT", "1m")
        .property("CTXPOOL_MEMORY_LIMIT", "2 MiB")
        .property("ctxpool.backend", "cuda")
        .run();
  }

  private static void refused(GpuRuntime.Builder builder, String... cause) {
    assertFails(IllegalArgumentException.class, builder::open, cause);
  }

  static final class Configured {
    public static void main(String[] args) {
      try (Logs logs = new Logs();
          GpuRuntime gpu = GpuRuntime.builder().backend(Backend.HOST).open()) {
        assertEquals(Backend.HOST, gpu.backend());
        assertEquals(2L * MIB, gpu.device(0).memoryStats().limitBytes());
        assertEquals(3, gpu.devices().size());
        LogRecord warning = logs.await("CTXPOOL_MEMORY_LIMT is not a ctxpool setting");
        assertEquals(Level.WARNING, warning.getLevel());
      }
    }

    private Configured() {}
  }
}
