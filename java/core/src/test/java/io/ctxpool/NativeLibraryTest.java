package io.ctxpool;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.File;
import java.io.IOException;
import java.lang.reflect.Method;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.jar.JarEntry;
import java.util.jar.JarOutputStream;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import java.util.zip.Deflater;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class NativeLibraryTest {
  private static Path library;
  private static Path jar;

  @TempDir Path folder;

  /** Loads the library in as many class loaders as asked, and prints each file that is mapped. */
  static final class Deploy {
    public static void main(String[] args) throws Exception {
      URL[] classPath = {
        NativeLibrary.class.getProtectionDomain().getCodeSource().getLocation(),
        Path.of(args[0]).toUri().toURL()
      };
      for (int i = 0; i < Integer.parseInt(args[1]); i++) {
        try (var loader = new URLClassLoader(classPath, ClassLoader.getPlatformClassLoader())) {
          Method load = loader.loadClass(NativeLibrary.class.getName()).getDeclaredMethod("load");
          load.setAccessible(true);
          load.invoke(null);
          load.invoke(null);
        }
      }
      Files.readAllLines(Path.of("/proc/self/maps")).stream()
          // A load that noexec refuses may leave a mapping behind, but no executable one.
          .filter(line -> line.contains("libctxpool") && line.contains(" r-xp "))
          .map(line -> "mapped " + line.substring(line.indexOf('/')))
          .distinct()
          .forEach(System.out::println);
    }

    private Deploy() {}
  }

  @BeforeAll
  static void packTheLibrary(@TempDir Path shared) throws IOException {
    library =
        Pattern.compile(File.pathSeparator)
            .splitAsStream(System.getProperty("java.library.path"))
            .map(entry -> Path.of(entry, "libctxpool.so"))
            .filter(Files::exists)
            .findFirst()
            .orElseThrow()
            .toRealPath();
    jar = shared.resolve("native.jar");
    String architecture = System.getProperty("os.arch").replace("amd64", "x86_64");
    try (JarOutputStream out = new JarOutputStream(Files.newOutputStream(jar))) {
      out.setLevel(Deflater.NO_COMPRESSION);
      out.putNextEntry(new JarEntry("io/ctxpool/native/linux-" + architecture + "/libctxpool.so"));
      Files.copy(library, out);
    }
  }

  @Test
  void libraryPathComesBeforeTheJar() throws Exception {
    assertEquals(List.of(library.toString()), mapped(deploy(1)));
  }

  @Test
  void siblingClassLoadersShareALibraryPath() throws Exception {
    assertEquals(3, mapped(deploy(3)).size());
  }

  @Test
  void twentyRedeploysEachGetALibraryAndLeaveNoFile() throws Exception {
    List<String> files = mapped(fromJar(20).property("java.io.tmpdir", folder));
    assertEquals(20, files.size());
    assertAllIn(folder, files);
    try (Stream<Path> left = Files.list(folder)) {
      assertEquals(List.of(), left.toList());
    }
  }

  @Test
  void folderIsSetByThePropertyAndThenTheVariable() throws Exception {
    ChildJvm.Builder child = fromJar(1).env("CTXPOOL_NATIVE_DIR", folder.resolve("variable"));
    assertAllIn(folder.resolve("variable"), mapped(child));
    child.property("ctxpool.nativeDir", folder.resolve("property"));
    assertAllIn(folder.resolve("property"), mapped(child));
  }

  @Test
  void unwritableTempFolderHasAFallback() throws Exception {
    Path blocked = Files.createFile(folder.resolve("file"));
    assertAllIn(
        folder,
        mapped(fromJar(1).property("java.io.tmpdir", blocked).env("XDG_RUNTIME_DIR", folder)));
  }

  @Test
  void noexecTempFolderHasAFallback() throws Exception {
    Path noexec = Files.createDirectory(folder.resolve("noexec"));
    ChildJvm.Builder child = fromJar(1).under(mountingNoexec(noexec));
    assertAllIn(
        folder, mapped(child.property("java.io.tmpdir", noexec).env("XDG_RUNTIME_DIR", folder)));
    assertFails(child.property("ctxpool.nativeDir", noexec), "in " + noexec + ": ");
  }

  @Test
  void unusableChosenFolderIsAnErrorThatNamesIt() throws Exception {
    Path blocked = Files.createFile(folder.resolve("file"));
    assertFails(fromJar(1).property("ctxpool.nativeDir", blocked), "in " + blocked + ": ");
    assertFails(fromJar(1).property("ctxpool.nativeDir", "~/native"), "write the path out");
  }

  @Test
  void damagedLibraryOnThePathIsAnErrorThatNamesIt() throws Exception {
    Path damaged = Files.writeString(folder.resolve("libctxpool.so"), "not a library");
    assertFails(deploy(1).property("java.library.path", folder), "Cannot load " + damaged);
  }

  @Test
  void wrongArchitectureIsNamed() throws Exception {
    assertFails(fromJar(1).property("os.arch", "s390x"), "no native library for linux-s390x");
  }

  @Test
  void wrongOperatingSystemIsNamed() throws Exception {
    assertFails(fromJar(1).property("os.name", "FreeBSD"), "Linux only, and this is FreeBSD");
  }

  /** A command whose child alone sees the folder mounted noexec. Skips the test if none may. */
  private static List<String> mountingNoexec(Path target) throws Exception {
    String mount = "mount -t tmpfs -o noexec tmpfs \"$0\" && exec \"$@\"";
    List<String> command =
        List.of(
            "env", "unshare", "--map-root-user", "--mount", "sh", "-c", mount, target.toString());
    assumeTrue(
        new ProcessBuilder(command).start().waitFor() == 0, "needs a mount namespace of its own");
    return command;
  }

  private static ChildJvm.Builder deploy(int times) {
    return ChildJvm.of(Deploy.class).args(jar, times).env("CTXPOOL_NATIVE_DIR", "");
  }

  private ChildJvm.Builder fromJar(int times) {
    return deploy(times).property("java.library.path", folder);
  }

  private static List<String> mapped(ChildJvm.Builder child) throws Exception {
    return child
        .run()
        .lines()
        .filter(line -> line.startsWith("mapped "))
        .map(line -> line.substring("mapped ".length()))
        .toList();
  }

  private static void assertAllIn(Path expected, List<String> files) throws IOException {
    assertEquals(
        List.of(expected.toRealPath()),
        files.stream().map(file -> Path.of(file).getParent()).distinct().toList());
  }

  private static void assertFails(ChildJvm.Builder builder, String cause) throws Exception {
    try (ChildJvm child = builder.start()) {
      String output = child.expectExit(1);
      assertTrue(output.contains("UnsatisfiedLinkError") && output.contains(cause), output);
    }
  }
}
