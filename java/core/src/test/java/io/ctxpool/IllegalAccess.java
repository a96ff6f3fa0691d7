package io.ctxpool;

/** A real sticky error, after which the process has no GPU. */
public final class IllegalAccess {
  /** Spins for about a tenth of a second, then stores through its argument. */
  private static final String STRAY_STORE =
      """
      .version 7.0
      .target sm_75
      .address_size 64
      .visible .entry stray(.param .u64 address) {
        .reg .u64 %start, %now, %target;
        .reg .pred %early;
        mov.u64 %start, %globaltimer;
      spin:
        mov.u64 %now, %globaltimer;
        sub.u64 %now, %now, %start;
        setp.lt.u64 %early, %now, 100000000;
        @%early bra spin;
        ld.param.u64 %target, [address];
        st.global.u64 [%target], %now;
        ret;
      }
      """;

  private IllegalAccess() {}

  /** Returns before the error strikes. */
  public static void launch(GpuRuntime gpu, Context ctx) {
    Kernel stray = gpu.loadKernel("stray", KernelSource.ptx(STRAY_STORE));
    ctx.launch(Launch.builder(stray).grid(1).block(1).value(0x1000L).build());
  }
}
