package io.ctxpool.bench;

import java.util.concurrent.TimeUnit;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.openjdk.jmh.annotations.Mode;
import org.openjdk.jmh.runner.Runner;
import org.openjdk.jmh.runner.RunnerException;
import org.openjdk.jmh.runner.options.ChainedOptionsBuilder;
import org.openjdk.jmh.runner.options.OptionsBuilder;
import org.openjdk.jmh.runner.options.TimeValue;
import org.openjdk.jmh.runner.options.VerboseMode;

/**
 * One JMH benchmark, run quietly. By default it runs in the suite's JVM, which is a fork already,
 * since starting CUDA and cuBLAS anew takes longer than the measurement.
 */
final class Jmh {
  private final ChainedOptionsBuilder options = new OptionsBuilder();

  Jmh(Bench bench, Class<?> type, String method) {
    TimeValue iteration = TimeValue.milliseconds(millis(bench));
    options
        .include(Pattern.quote(type.getCanonicalName() + "." + method) + "$")
        .mode(Mode.Throughput)
        .timeUnit(TimeUnit.SECONDS)
        .warmupIterations(warmUps())
        .warmupTime(iteration)
        .measurementIterations(iterations(bench))
        .measurementTime(iteration)
        .forks(0)
        .shouldFailOnError(true)
        .verbosity(VerboseMode.SILENT);
  }

  static long millis(Bench bench) {
    return (long) bench.options.number("millis", 250);
  }

  static int warmUps() {
    return 3;
  }

  static int iterations(Bench bench) {
    return bench.repeats(5);
  }

  /** Has a C++ peer measure something on the same schedule. */
  static Peer.Reply ask(Bench bench, Peer peer, String name, Object... words)
      throws InterruptedException {
    Stream<Object> schedule = Stream.of(name, warmUps(), iterations(bench), millis(bench));
    return peer.ask(Stream.concat(schedule, Stream.of(words)).toArray());
  }

  /** In a JVM of its own, for work so short that the compiler's view of other code would show. */
  Jmh forked() {
    options.forks(1);
    return this;
  }

  Jmh threads(int threads) {
    // Threads that spin until all are ready starve the others where cores are few.
    options.threads(threads).syncIterations(threads <= Machine.CORES);
    return this;
  }

  Jmh param(String name, Object value) {
    options.param(name, value.toString());
    return this;
  }

  /** Invocations a second over all threads, in each iteration. */
  Samples perSecond() throws RunnerException {
    System.setProperty("jmh.ignoreLock", "true");
    return Samples.of(
        new Runner(options.build())
            .runSingle().getAggregatedResult().getIterationResults().stream()
                .mapToDouble(iteration -> iteration.getPrimaryResult().getScore())
                .toArray());
  }
}
