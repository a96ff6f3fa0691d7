package io.ctxpool.examples;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.ChildJvm;
import org.junit.jupiter.api.Test;

class DemoTest {
  @Test
  void moreModelsThanFitAreAllServedRightly() throws Exception {
    String output = ChildJvm.of(Demo.class).args("serve").run();

    assertTrue(output.contains("24 models, 96 MiB in all, under a limit of 24 MiB"), output);
    assertTrue(output.contains("2000 of 2000 answers were right"), output);
    assertFalse(output.contains(" 0 on disk"), output);
  }

  @Test
  void aKilledRunCarriesOnToTheSameWeights() throws Exception {
    String output = ChildJvm.of(Demo.class).run();

    String afterKill = output.substring(output.indexOf("SIGKILL"));
    assertTrue(afterKill.contains("restored checkpoint 5 in "), output);
    assertFalse(afterKill.contains("; 160 of 1440 images"), "it started again:\n" + output);
    assertEquals(4, afterKill.lines().filter(line -> line.startsWith("ok ")).count(), output);
  }
}
