package io.ctxpool.bench;

/** Wall-clock timing, in seconds, for work that is too long or too stateful for JMH. */
final class Timing {
  interface Work {
    void run() throws Exception;
  }

  interface Measurement {
    double take() throws Exception;
  }

  private Timing() {}

  static double since(long nanoTime) {
    return (System.nanoTime() - nanoTime) / 1e9;
  }

  static double seconds(Work work) throws Exception {
    long start = System.nanoTime();
    work.run();
    return since(start);
  }
}
