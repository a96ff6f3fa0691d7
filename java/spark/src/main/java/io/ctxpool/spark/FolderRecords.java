package io.ctxpool.spark;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import io.ctxpool.Location;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.channels.FileChannel;
import java.nio.file.FileAlreadyExistsException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.UUID;
import java.util.stream.Stream;

/** Files in a shared folder. Each is made by a hard link from a draft, which cannot replace one. */
final class FolderRecords implements Records {
  private static final int LONGEST = 16 << 20;

  private final Path root;

  FolderRecords(Path root) {
    if (!root.isAbsolute()) {
      throw new IllegalArgumentException(
          "the directory must be an absolute path, since each executor has a working directory of"
              + " its own, but is \""
              + root
              + "\"");
    }
    this.root = root;
  }

  @Override
  public Location locate(String name) {
    return Location.of(root.resolve(name));
  }

  @Override
  public List<String> names() throws IOException {
    try (Stream<Path> files = Files.list(root)) {
      return files.map(file -> String.valueOf(file.getFileName())).toList();
    } catch (NoSuchFileException e) {
      return List.of();
    } catch (UncheckedIOException e) {
      throw new IOException(e);
    }
  }

  @Override
  public Optional<String> read(String name) throws IOException {
    try (InputStream in = Files.newInputStream(root.resolve(name))) {
      return Optional.of(new String(in.readNBytes(LONGEST), ISO_8859_1));
    } catch (NoSuchFileException e) {
      return Optional.empty();
    }
  }

  @Override
  public boolean create(String name, String text) throws IOException {
    Path draft = root.resolve(name + ".draft-" + UUID.randomUUID());
    boolean made = true;
    try {
      Files.writeString(draft, text, ISO_8859_1, StandardOpenOption.CREATE_NEW);
      sync(draft);
      Files.createLink(root.resolve(name), draft);
    } catch (FileAlreadyExistsException e) {
      made = false;
    } finally {
      Files.deleteIfExists(draft);
    }
    sync(root);
    return made;
  }

  @Override
  public void delete(String name) throws IOException {
    Files.deleteIfExists(root.resolve(name));
  }

  @Override
  public boolean hasGeneration(String part, long generation) {
    String name = String.format(Locale.ROOT, "gen-%08d", generation);
    return Files.isDirectory(root.resolve(part).resolve(name));
  }

  private static void sync(Path path) throws IOException {
    try (FileChannel channel = FileChannel.open(path)) {
      channel.force(true);
    }
  }

  @Override
  public String toString() {
    return root.toString();
  }
}
