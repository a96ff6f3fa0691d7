//! The application's own kernels, and interop with other CUDA libraries.

use ctxpool::DType::{F32, I32};
use ctxpool::ErrorKind::{Cancelled, Compile, InvalidArgument, InvalidState, Unsupported};
use ctxpool::{Backend, Error, KernelSource, Launch, Owner, Runtime};

use crate::matrices::{Desk, assert_fails, download, upload};

on_both! {
    an_interop_block_gets_the_stream_and_keeps_its_own_error,
}

const SAXPY: &str = r#"
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}"#;

const STORE: &str = "
.version 7.0
.target sm_60
.address_size 64
.visible .entry store(.param .u64 to, .param .u32 value) {
  .reg .u64 %address;
  .reg .u32 %word;
  ld.param.u64 %address, [to];
  ld.param.u32 %word, [value];
  st.u32 [%address], %word;
  ret;
}";

fn cuda(source: &str) -> KernelSource {
    KernelSource::Cuda(source.into())
}

fn an_interop_block_gets_the_stream_and_keeps_its_own_error(backend: Backend) {
    let desk = Desk::new(backend);
    let (ctx, x) = (&desk.ctx, desk.vector(F32, &[1.0]));
    assert_eq!(
        ctx.interop(&[&x], &[], |lent| Ok(lent.stream_handle())).unwrap(),
        ctx.stream_handle().unwrap()
    );
    assert_fails(ctx.interop(&[], &[&x], |_| Err::<(), _>(Error::new(Cancelled, "mine"))), Cancelled, "mine");
    assert_fails(ctx.interop(&[], &[], |_| ctx.zero(&x)), InvalidState, "interop block");
    assert_eq!(desk.get(&x).values, [1.0]);
    x.close();
    assert_fails(ctx.interop(&[&x], &[], |_| Ok(())), InvalidState, "closed");
}

pub fn launch(kernel: &ctxpool::Kernel, grid: [u32; 3], block: [u32; 3]) -> Launch {
    // SAFETY: the tests' kernels keep to the buffers that they are given.
    unsafe { Launch::new(kernel, grid, block) }
}

#[test]
fn the_host_refuses_kernels_and_handles() {
    let desk = Desk::new(Backend::Host);
    assert_fails(desk.gpu.load_kernel("saxpy", cuda(SAXPY)), Unsupported, "host back end");
    assert_fails(desk.gpu.kernel("saxpy"), InvalidArgument, "no kernel is named");
    assert_fails(desk.ctx.interop(&[], &[], |lent| lent.cublas_handle()), Unsupported, "host back end");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_c_and_ptx_kernels_run_on_a_card_and_on_its_partitions() {
    for builder in [Runtime::builder(), Runtime::builder().set("partitions", "8,8")] {
        let gpu = builder.backend(Backend::Cuda).devices(&[0]).open().unwrap();
        let pool = gpu.limited_pool(1, 1).unwrap();
        let saxpy = gpu.load_kernel("saxpy", cuda(SAXPY)).unwrap();
        gpu.load_kernel("store", KernelSource::Ptx(STORE.into())).unwrap();
        for device in gpu.devices() {
            let ctx = pool.current_on(&Owner::this_thread(), device.index()).unwrap();
            let [x, y] = [[1.0, 2.0, 3.0], [10.0; 3]].map(|values| upload(&ctx, F32, &[3], &values));
            ctx.launch(&launch(&saxpy, [2, 1, 1], [2, 1, 1]).value(2f32).reads(&x).writes(&y).value(3))
                .unwrap();
            assert_eq!(download(&ctx, &y).values, [12.0, 14.0, 16.0]);
            let (store, words) = (gpu.kernel("store").unwrap(), device.allocate(I32, &[2]).unwrap());
            ctx.launch(&launch(&store, [1; 3], [1; 3]).writes(&words.slice(1, 1).unwrap()).value(42))
                .unwrap();
            assert_eq!(download(&ctx, &words).values, [0.0, 42.0]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn another_context_sees_a_slow_kernels_write() {
    const SLOW: &str = r#"
    extern "C" __global__ void slow(int* to) {
      extern __shared__ int staged[];
      staged[0] = 9;
      for (long long start = clock64(); clock64() - start < 50000000;) {}
      *to = staged[0];
    }"#;
    let desk = Desk::new(Backend::Cuda);
    let (slow, word) = (desk.gpu.load_kernel("slow", cuda(SLOW)).unwrap(), desk.vector(I32, &[0.0]));
    desk.ctx.launch(&launch(&slow, [1; 3], [1; 3]).shared_bytes(48 << 10).writes(&word)).unwrap();
    let read = || download(&desk.pool.acquire(&Owner::this_thread()).unwrap(), &word).values;
    assert_eq!(std::thread::scope(|scope| scope.spawn(read).join().unwrap()), [9.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_does_not_compile_gives_the_compilers_log() {
    let gpu = &Desk::new(Backend::Cuda).gpu;
    assert_fails(gpu.load_kernel("saxpy", cuda(&SAXPY.replace("a * x", "oops * x"))), Compile, "oops");
    assert_fails(
        gpu.load_kernel("store", KernelSource::Ptx(STORE.replace("st.u32", "oops.u32"))),
        Compile,
        "oops",
    );
    assert_fails(gpu.load_kernel("saxpy", cuda(&SAXPY.replace("extern \"C\"", ""))), Compile, "extern \"C\"");
    gpu.load_kernel("saxpy", cuda(SAXPY)).unwrap();
    gpu.load_kernel("saxpy", cuda(SAXPY)).unwrap();
    assert_fails(gpu.load_kernel("saxpy", cuda(&SAXPY.replace("+=", "-="))), InvalidArgument, "other source");
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_that_does_not_fit_its_kernel_is_refused() {
    let desk = Desk::new(Backend::Cuda);
    let (saxpy, x) = (desk.gpu.load_kernel("saxpy", cuda(SAXPY)).unwrap(), desk.vector(F32, &[1.0]));
    let start = |grid, block| launch(&saxpy, grid, block).value(1f32).reads(&x).writes(&x);
    let refused = |launch: Launch, words| assert_fails(desk.ctx.launch(&launch), InvalidArgument, words);
    refused(start([1; 3], [1; 3]), "takes 4 arguments, not 3");
    refused(start([1; 3], [1; 3]).value(1i64), "argument 3");
    refused(start([1; 3], [1; 3]).value(1f32), "not a float of 32 bits");
    refused(start([1; 3], [64, 32, 1]).value(1), "threads");
    refused(start([1, 1 << 16, 1], [1; 3]).value(1), "grid");
    refused(start([1; 3], [1; 3]).value(1).shared_bytes(1 << 30), "shared memory");
    desk.ctx.launch(&start([0, 1, 1], [1; 3]).value(1)).unwrap();
    desk.ctx.launch(&start([1; 3], [1; 3]).value(1)).unwrap();
    assert_eq!(desk.get(&x).values, [2.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_lent_cublas_handle_works_and_comes_back_with_its_modes_reset() {
    use libloading::os::unix::{Library, RTLD_NOW};
    type Scale = unsafe extern "C" fn(u64, i32, *const f32, u64, i32) -> i32;
    type SetPointerMode = unsafe extern "C" fn(u64, i32) -> i32;
    let desk = Desk::new(Backend::Cuda);
    let x = desk.vector(F32, &[1.0, 2.0]);
    let block = |lent: &ctxpool::Interop| {
        let (handle, address) = (lent.cublas_handle()?, x.address()?);
        assert_ne!(lent.cusolver_handle()?, 0);
        // SAFETY: this finds the cuBLAS that is already loaded, and the signatures are its own.
        unsafe {
            let loaded = |file| Library::open(Some(file), RTLD_NOW | libc::RTLD_NOLOAD);
            let cublas = loaded("libcublas.so.13").or_else(|_| loaded("libcublas.so.12")).unwrap();
            assert_eq!(cublas.get::<Scale>("cublasSscal_v2").unwrap()(handle, 2, &3.0, address, 1), 0);
            assert_eq!(cublas.get::<SetPointerMode>("cublasSetPointerMode_v2").unwrap()(handle, 1), 0);
        }
        Ok(())
    };
    desk.ctx.interop(&[], &[&x], block).unwrap();
    // With the pointer mode left at "device", the GPU would fault on this host scalar.
    desk.ctx.blas().scal(2.0, &x).unwrap();
    assert_eq!(desk.get(&x).values, [6.0, 12.0]);
}
