package io.ctxpool;

import static io.ctxpool.Concurrently.collectUntil;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.lang.management.ManagementFactory;
import java.lang.ref.WeakReference;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.Callable;
import javax.management.ObjectName;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** The library in an application server's class loaders, and on the module path. */
class DeploymentTest {
  @Test
  void siblingsWorkSideBySideAndTwentyRedeploysLeaveNothingBehind() throws Exception {
    ChildJvm.of(Server.class).property("ctxpool.backend", "host").run();
  }

  @Test
  @Tag("virtual-threads") // For its JDK, which warns of native access.
  void theOneDocumentedFlagGrantsTheNamedModuleNativeAccess() throws Exception {
    ChildJvm.Builder child =
        ChildJvm.of(Modular.class)
            .property("ctxpool.backend", "host")
            .flags("--module-path=" + Path.of(sourceOf(GpuRuntime.class).toURI()))
            .flags("--add-modules=io.ctxpool")
            .flags("--patch-module=io.ctxpool=" + Path.of(sourceOf(Modular.class).toURI()));
    assertMentions(child.run(), "WARNING", "--enable-native-access=io.ctxpool");
    String output = child.flags("--enable-native-access=io.ctxpool").run();
    assertMentions(output, "worked in io.ctxpool");
    assertFalse(output.contains("restricted method"), output);
  }

  private static URL sourceOf(Class<?> type) {
    return type.getProtectionDomain().getCodeSource().getLocation();
  }

  /** Uses the library from the server's own thread, and gives the runtime to close on undeploy. */
  public static final class Application implements Callable<AutoCloseable> {
    public Application() {}

    @Override
    public AutoCloseable call() {
      GpuRuntime gpu = GpuRuntime.builder().hostDevices(2).open();
      ContextPool pool = gpu.limitedPool(2, 2);
      Context ctx = pool.current();
      DeviceBuffer buffer = gpu.scope("model").allocate("w", 0, DType.I32, 1);
      PinnedBuffer pinned = gpu.device(0).allocatePinned(4);
      pinned.asByteBuffer().putInt(42);
      ctx.uploadAsync(buffer, pinned).join();
      return () -> {
        int[] value = new int[1];
        try (gpu;
            Lease lease = pool.acquire()) {
          lease.download(buffer, value);
        }
        if (value[0] != 42) {
          throw new AssertionError("read " + value[0]);
        }
      };
    }
  }

  static final class Modular {
    public static void main(String[] args) throws Exception {
      new Application().call().close();
      System.out.println("worked in " + GpuRuntime.class.getModule().getName());
    }

    private Modular() {}
  }

  static final class Server {
    public static void main(String[] args) throws Exception {
      List<WeakReference<ClassLoader>> loaders = redeployTwentyTimes();
      until(
          "the library's threads have ended",
          () ->
              Thread.getAllStackTraces().keySet().stream()
                  .noneMatch(thread -> thread.getName().startsWith("ctxpool")));
      collectUntil(
          "every loader is collected",
          () -> loaders.stream().allMatch(loader -> loader.refersTo(null)));
      assertEquals(
          Set.of(),
          ManagementFactory.getPlatformMBeanServer()
              .queryNames(new ObjectName("io.ctxpool:*"), null));
      // The library path's file is free again, and still has what its first loader left in it.
      deploy(new ArrayList<>()).close();
    }

    /** Each deployment starts before the one that it replaces stops. */
    private static List<WeakReference<ClassLoader>> redeployTwentyTimes() throws Exception {
      List<WeakReference<ClassLoader>> loaders = new ArrayList<>();
      AutoCloseable running = deploy(loaders);
      for (int i = 0; i < 20; i++) {
        AutoCloseable next = deploy(loaders);
        running.close();
        running = next;
      }
      running.close();
      return loaders;
    }

    private static AutoCloseable deploy(List<WeakReference<ClassLoader>> loaders) throws Exception {
      URL[] path = {sourceOf(GpuRuntime.class), sourceOf(Application.class)};
      URLClassLoader loader = new URLClassLoader(path, ClassLoader.getPlatformClassLoader());
      loaders.add(new WeakReference<>(loader));
      Object application =
          loader.loadClass(Application.class.getName()).getConstructor().newInstance();
      return (AutoCloseable) ((Callable<?>) application).call();
    }

    private Server() {}
  }
}
