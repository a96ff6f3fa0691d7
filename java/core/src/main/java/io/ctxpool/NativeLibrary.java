package io.ctxpool;

import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.URL;
import java.net.URLConnection;
import java.nio.file.Files;
import java.nio.file.InvalidPathException;
import java.nio.file.Path;
import java.util.List;
import java.util.Objects;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.jspecify.annotations.Nullable;

/**
 * Loads the native library: from the library path if it is there, else from the jar.
 *
 * <p>A JVM lets only one class loader load a given file. So the jar's library is copied to a file
 * that no one else uses, which is deleted once it is mapped. Sibling class loaders and redeployed
 * applications each get a library of their own, and nothing is left on disk.
 */
final class NativeLibrary {
  private static final String NAME = "ctxpool";
  private static final String FILE_NAME = "libctxpool.so";
  private static final String FOLDER_PROPERTY = "ctxpool.nativeDir";
  private static final String FOLDER_VARIABLE = "CTXPOOL_NATIVE_DIR";

  private static boolean loaded;

  private NativeLibrary() {}

  /**
   * Loads the library unless this class loader already has it. A failed call may be repeated.
   *
   * @throws UnsatisfiedLinkError with the cause and what to do about it
   */
  static synchronized void load() {
    if (loaded) {
      return;
    }
    String os = System.getProperty("os.name", "");
    if (!os.equals("Linux")) {
      throw new UnsatisfiedLinkError("ctxpool runs on Linux only, and this is " + os);
    }
    try {
      System.loadLibrary(NAME);
    } catch (UnsatisfiedLinkError failure) {
      File installed = findOnLibraryPath();
      if (installed == null) {
        loadCopy(findInJar(failure));
      } else if (String.valueOf(failure.getMessage()).contains("in another classloader")) {
        loadCopy(() -> Files.newInputStream(installed.toPath()));
      } else {
        // Whoever put it there meant it to be used, so the jar's is no substitute.
        throw error(
            "Cannot load %s from java.library.path: %s. Replace it, or remove it to use the jar's"
                .formatted(installed, failure.getMessage()),
            failure);
      }
    }
    loaded = true;
  }

  private static @Nullable File findOnLibraryPath() {
    return Pattern.compile(File.pathSeparator)
        .splitAsStream(System.getProperty("java.library.path", ""))
        .map(folder -> new File(folder.isEmpty() ? "." : folder, FILE_NAME))
        .filter(File::isFile)
        .findFirst()
        .orElse(null);
  }

  private static Source findInJar(UnsatisfiedLinkError libraryPathFailure) {
    String platform = "linux-" + System.getProperty("os.arch", "").replace("amd64", "x86_64");
    URL resource = NativeLibrary.class.getResource("native/" + platform + "/" + FILE_NAME);
    if (resource == null) {
      throw error(
          ("This ctxpool jar has no native library for %s, and java.library.path has no %s."
                  + " Build a jar on this platform with `./run dist`")
              .formatted(platform, FILE_NAME),
          libraryPathFailure);
    }
    return () -> {
      URLConnection connection = resource.openConnection();
      // A cached connection keeps the jar open, and reads the old one after a redeploy.
      connection.setUseCaches(false);
      return connection.getInputStream();
    };
  }

  private static void loadCopy(Source source) {
    StringBuilder attempts = new StringBuilder();
    for (String folder : folders()) {
      try {
        loadCopyIn(Path.of(folder), source);
        return;
      } catch (IOException | InvalidPathException | UnsatisfiedLinkError failure) {
        attempts.append("\n  in ").append(folder).append(": ").append(failure);
      }
    }
    String advice =
        attempts.indexOf("GLIBC_") >= 0
            ? "It needs a newer glibc than this system has: build a jar here with `./run dist`"
            : "Set %s or %s to a writable folder that is not mounted noexec"
                .formatted(FOLDER_PROPERTY, FOLDER_VARIABLE);
    throw new UnsatisfiedLinkError(
        "Cannot load ctxpool's native library. " + advice + ". Tried" + attempts);
  }

  private static void loadCopyIn(Path folder, Source source) throws IOException {
    if (!Files.isDirectory(folder)) {
      if (folder.toString().matches("([~$]|\\w+:/).*")) {
        throw new IOException("write the path out, with no ~, variable or URL");
      }
      Files.createDirectories(folder);
    }
    // Only its owner can read or write this file, so it is filled in place and not replaced.
    Path copy = Files.createTempFile(folder, "libctxpool-", ".so").toAbsolutePath();
    try {
      try (InputStream in = source.open();
          OutputStream out = Files.newOutputStream(copy)) {
        in.transferTo(out);
      }
      System.load(copy.toString());
    } finally {
      if (!copy.toFile().delete()) {
        copy.toFile().deleteOnExit();
      }
    }
  }

  /** The chosen folder alone, or else the usual ones: hardened hosts mount some of them noexec. */
  private static List<String> folders() {
    List<String> chosen =
        present(System.getProperty(FOLDER_PROPERTY), System.getenv(FOLDER_VARIABLE));
    if (!chosen.isEmpty()) {
      return chosen.subList(0, 1);
    }
    // The JVM gives "?" as the home of a user who has none.
    String home = System.getProperty("user.home", "");
    return present(
        System.getProperty("java.io.tmpdir"),
        System.getenv("XDG_RUNTIME_DIR"),
        home.startsWith("/") ? home + "/.cache" : null,
        "/var/tmp",
        "/dev/shm",
        System.getProperty("user.dir"));
  }

  private static List<String> present(@Nullable String... values) {
    return Stream.of(values).filter(Objects::nonNull).filter(v -> !v.isEmpty()).distinct().toList();
  }

  private static UnsatisfiedLinkError error(String message, Throwable cause) {
    UnsatisfiedLinkError error = new UnsatisfiedLinkError(message);
    error.initCause(cause);
    return error;
  }

  /** The library's bytes, which can be read more than once. */
  private interface Source {
    InputStream open() throws IOException;
  }
}
