package io.ctxpool;

import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.junit.jupiter.api.function.Executable;

/** Checks that a failure says what caused it. */
public final class Failures {
  private Failures() {}

  public static <T extends Throwable> T assertFails(
      Class<T> type, Executable call, String... words) {
    T failure = assertThrows(type, call);
    assertMentions(String.valueOf(failure.getMessage()), words);
    return failure;
  }

  public static void assertMentions(String text, String... words) {
    for (String word : words) {
      assertTrue(text.contains(word), () -> "no \"" + word + "\" in: " + text);
    }
  }
}
