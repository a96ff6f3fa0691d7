package io.ctxpool.bench;

import static io.ctxpool.bench.Bench.ON_GPU;

import io.ctxpool.DType;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;

/** Matrix products, direct and recorded, beside C++ that calls cuBLAS itself. */
final class ComputeSuite {
  private static final int THREADS = 16;

  private final Bench bench;
  private final Peer blas;

  private ComputeSuite(Bench bench, Peer blas) {
    this.bench = bench;
    this.blas = blas;
  }

  static void run(Bench bench) throws InterruptedException {
    boolean products =
        bench.wants("gemm-threads", "chains", "gemm-small", "gemm-large", "gemm-bf16");
    try (Peer blas = Peer.cuda(bench, products, "blas.cpp", cublasFlags())) {
      var unused = Shared.GPU.device(0).freeBytes(); // Opens the device while the peer compiles.
      blas.awaitStart();
      ComputeSuite suite = new ComputeSuite(bench, blas);
      int large = ON_GPU ? 8192 : 128;
      // First, while both sides still have nothing but a context.
      bench.row("gemm-threads", suite::manyThreads);
      suite.oneThread("gemm-small", DType.F32, ON_GPU ? 512 : 32, ON_GPU ? 1000 : 10);
      suite.oneThread("gemm-large", DType.F32, large, 2);
      suite.oneThread("gemm-bf16", DType.BF16, large, ON_GPU ? 20 : 2);
      bench.row("chains", () -> suite.chains(1));
      bench.row("chains", () -> suite.chains(THREADS));
      if (ON_GPU) {
        bench.row("encoder", () -> Encoder.measure(bench, THREADS, /* tf32= */ false));
        bench.row("encoder", () -> Encoder.measure(bench, THREADS, /* tf32= */ true));
      }
    }
  }

  /** A toolkit may come without cuBLAS. Python's wheel has it, but only under a versioned name. */
  static String[] cublasFlags() {
    for (String folder : System.getenv().getOrDefault("LD_LIBRARY_PATH", "").split(":", -1)) {
      if (Files.exists(Path.of(folder, "libcublas.so"))) {
        return new String[] {"-L" + folder, "-lcublas"};
      }
      for (String name : List.of("libcublas.so.13", "libcublas.so.12")) {
        Path library = Path.of(folder, name);
        if (Files.exists(library)) {
          return new String[] {
            "-Xcompiler", "-idirafter," + folder + "/../include", "-Xlinker", library.toString()
          };
        }
      }
    }
    return new String[] {"-lcublas"};
  }

  private void manyThreads() throws Exception {
    int batch = ON_GPU ? 250 : 2;
    long bare = Shared.GPU.device(0).freeBytes();
    Samples ours = products("multiply", DType.F32, 64, batch, THREADS);
    long taken = bare - GemmBenchmark.freeBytesInUse;
    Peer.Reply each = Jmh.ask(bench, blas, "own", "F32", 64, batch, THREADS);
    Peer.Reply locked = Jmh.ask(bench, blas, "locked", "F32", 64, batch, THREADS);
    Row.of("gemm-threads 64^3 F32, 16 threads", ours.times(1e-3), "k/s")
        .beside("a handle each", each.get(0).times(1e-3))
        .beside("one locked handle", locked.get(0).times(1e-3))
        .print();
    Row.of("gemm-threads device memory over a bare context", taken / 0x1p20, "MiB")
        .beside("a handle each", each.get(1).times(0x1p-20))
        .print();
  }

  private void oneThread(String name, DType type, int size, int batch) {
    double teraflop = 2e-12 * size * size * size;
    bench.row(
        name,
        () ->
            Row.of(
                    name + " " + size + "^3 " + type,
                    products("multiply", type, size, batch, 1).times(teraflop),
                    "TFLOP/s")
                .beside(
                    "cuBLAS",
                    Jmh.ask(bench, blas, "own", type, size, batch, 1).get(0).times(teraflop))
                .print());
  }

  private void chains(int threads) throws Exception {
    int length = ON_GPU ? 48 : 2;
    Samples ours = products("replay", DType.F32, 64, length, threads);
    Row row =
        Row.of(
                "chains of " + length + " 64^3, recorded, threads=" + threads,
                ours.times(1e-3),
                "k/s")
            .beside("a C++ graph", chainsOf("graph", length, threads))
            .beside(
                "direct calls", products("multiply", DType.F32, 64, length, threads).times(1e-3));
    if (threads > 1) {
      row.beside("one locked handle", chainsOf("locked", length, threads));
    }
    row.print();
  }

  private Samples chainsOf(String peer, int length, int threads) throws InterruptedException {
    return Jmh.ask(bench, blas, peer, "F32", 64, length, threads).get(0).times(1e-3);
  }

  private Samples products(String method, DType type, int size, int batch, int threads)
      throws Exception {
    return new Jmh(bench, GemmBenchmark.class, method)
        .param("type", type)
        .param("size", size)
        .param("batch", batch)
        .threads(threads)
        .perSecond()
        .times(batch);
  }
}
