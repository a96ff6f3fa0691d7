package io.ctxpool;

import java.nio.file.Path;
import org.jspecify.annotations.Nullable;

/**
 * Where a checkpoint or a model is: a path, or a URL such as {@code s3://bucket/run}. An object
 * store's credentials come from its usual environment variables.
 */
public final class Location {
  /** An absolute path, or a URL that the native library has yet to check. */
  final String text;

  private Location(String text) {
    this.text = text;
  }

  /**
   * From a path, or an {@code s3://}, {@code gs://} or {@code az://} URL, as a setting or an
   * argument gives it. Spaces around it do not count.
   */
  public static Location of(String text) {
    String stripped = text.strip();
    return stripped.contains("://") ? new Location(stripped) : of(Path.of(stripped));
  }

  /** From a path on the default file system. */
  public static Location of(Path path) {
    return new Location(NativeCheckpoints.path(path));
  }

  @Override
  public boolean equals(@Nullable Object other) {
    return other instanceof Location location && text.equals(location.text);
  }

  @Override
  public int hashCode() {
    return text.hashCode();
  }

  @Override
  public String toString() {
    return text;
  }
}
