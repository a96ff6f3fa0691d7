//! Recordings. Each runs several times, since CUDA makes a graph of it only the second time.

use ctxpool::DType::{BF16, F32, I32};
use ctxpool::ErrorKind::{Cancelled, InvalidArgument, InvalidState, OutOfMemory};
use ctxpool::testing::Faults;
use ctxpool::{
    AcquireOptions, Activation, Backend, Buffer, Error, GemmOptions, KernelSource, Owner, Runtime,
};

use crate::kernels::launch;
use crate::matrices::{Desk, assert_fails, download, upload};

on_both! {
    a_recording_gives_what_its_direct_calls_give,
    threads_share_one_with_their_own_buffers_and_temporaries,
    a_run_is_ordered_with_other_contexts,
    more_bindings_than_graphs_are_kept_for_all_stay_right,
    a_binding_keeps_what_the_calls_do_not_write,
    a_bad_run_enqueues_nothing,
    a_bad_call_is_refused_as_it_is_recorded,
    captures_and_drains_of_the_device_do_not_disturb_each_other,
}

const RUNS: usize = 4;

fn a_recording_gives_what_its_direct_calls_give(backend: Backend) {
    let desk = Desk::new(backend);
    // On CUDA the large one splits the graph, and its temporary is too large for a context's scratch.
    for (rows, size) in [(5, 24), (if backend == Backend::Cuda { 4608 } else { 64 }, 512)] {
        let [x, w] = [rows, size].map(|rows| desk.put(F32, &desk.random(F32, rows, size)));
        let bias = desk.vector(F32, &desk.random(F32, 1, size).values);
        let gelu = GemmOptions::new().activation(Activation::Gelu);
        macro_rules! calls {
            ($on:expr, $hidden:expr, $y:expr, $narrow:expr) => {{
                $on.zero($y)?;
                $on.blas().gemm_with_bias(&x, &w, &bias, $hidden, &gelu)?;
                $on.blas().axpy(2.0, $hidden, $y)?;
                $on.blas().gemm_with($hidden, &w, $y, &GemmOptions::new().beta(1.0))?;
                $on.blas().scal(0.5, $y)?;
                $on.copy(&x.slice(0, 1)?, &$y.slice(2, 1)?)?;
                $on.copy($y, $narrow)
            }};
        }
        let [hidden, y, expected] = [F32, F32, BF16].map(|dtype| desk.blank(dtype, &[rows, size]));
        (|| calls!(desk.ctx, &hidden, &y, &expected))().unwrap();
        let found = desk.blank(BF16, &[rows, size]);
        let recording = desk.gpu.record(0, |r| {
            let hidden = r.temporary(F32, x.shape())?;
            calls!(r, &hidden, &y, &found)
        });
        let recording = recording.unwrap();
        assert!(desk.get(&found).values[0].is_nan(), "recording runs nothing");
        for _ in 0..RUNS {
            desk.ctx.zero(&found).unwrap();
            desk.ctx.run(&recording).unwrap();
            assert!(desk.get(&found) == desk.get(&expected));
        }
    }
}

/// `y = 3·x`, by way of a temporary.
fn tripling(desk: &Desk, length: usize) -> (ctxpool::Recording, [Buffer; 2]) {
    let [x, y] = [(); 2].map(|()| desk.blank(F32, &[length]));
    let recording = desk.gpu.record(0, |r| {
        let double = r.temporary(F32, x.shape())?;
        r.copy(&x, &double)?;
        r.blas().scal(2.0, &double)?;
        r.copy(&x, &y)?;
        r.blas().axpy(1.0, &double, &y)
    });
    (recording.unwrap(), [x, y])
}

fn threads_share_one_with_their_own_buffers_and_temporaries(backend: Backend) {
    let desk = Desk::new(backend);
    let (recording, [x, y]) = tripling(&desk, 1000);
    x.close();
    let (pool, recording, x, y) = (&desk.pool, &recording, &x, &y);
    std::thread::scope(|threads| {
        for thread in 0..8 {
            threads.spawn(move || {
                for round in 0..40 {
                    let (ctx, value) =
                        (pool.acquire(&Owner::this_thread()).unwrap(), f64::from(thread * 100 + round));
                    let [input, output] = [value, -1.0].map(|it| upload(&ctx, F32, &[1000], &[it; 1000]));
                    ctx.run_with(recording, &[(x, &input), (y, &output)]).unwrap();
                    assert_eq!(download(&ctx, &output).values, [3.0 * value; 1000]);
                }
            });
        }
    });
}

fn a_run_is_ordered_with_other_contexts(backend: Backend) {
    const LENGTH: usize = 1 << 18;
    let desk = Desk::new(backend);
    let (recording, [x, y]) = tripling(&desk, LENGTH);
    let other = desk.pool.acquire(&Owner::new("other")).unwrap();
    desk.ctx.upload(&y, &vec![1f32; LENGTH]).unwrap();
    for _ in 0..10 {
        other.copy(&y, &x).unwrap();
        desk.ctx.run(&recording).unwrap();
        other.zero(&x).unwrap();
    }
    assert!(other.download_vec::<f32>(&y).unwrap().iter().all(|&value| value == 3f32.powi(10)));
}

fn more_bindings_than_graphs_are_kept_for_all_stay_right(backend: Backend) {
    let desk = Desk::new(backend);
    let (recording, [x, y]) = tripling(&desk, 1);
    let inputs = desk.vector(F32, &(0..150).map(f64::from).collect::<Vec<_>>());
    let outputs = desk.blank(F32, &[150]);
    // Bindings that change are staged, and those that stay get a graph each.
    for repeats in [1, 19] {
        for at in (0..150).flat_map(|at| std::iter::repeat_n(at, repeats)) {
            let [input, output] = [&inputs, &outputs].map(|all| all.slice(at, 1).unwrap());
            desk.ctx.zero(&output).unwrap();
            desk.ctx.run_with(&recording, &[(&x, &input), (&y, &output)]).unwrap();
        }
        assert_eq!(desk.get(&outputs).values, (0..150).map(|at| f64::from(3 * at)).collect::<Vec<_>>());
    }
}

fn a_binding_keeps_what_the_calls_do_not_write(backend: Backend) {
    let desk = Desk::new(backend);
    let recorded = desk.blank(F32, &[3]);
    let recording = desk.gpu.record(0, |r| {
        r.zero(&recorded.slice(0, 1)?)?;
        r.blas().scal(2.0, &recorded.slice(2, 1)?)
    });
    let recording = recording.unwrap();
    for round in (1..=RUNS).map(|round| round as f64) {
        let all = desk.vector(F32, &[round; 5]);
        desk.ctx.run_with(&recording, &[(&recorded, &all.slice(1, 3).unwrap())]).unwrap();
        assert_eq!(desk.get(&all).values, [round, 0.0, round, 2.0 * round, round]);
    }
}

fn a_bad_run_enqueues_nothing(backend: Backend) {
    let desk = Desk::new(backend);
    let [first, x, y, stranger] = [(); 4].map(|()| desk.vector(F32, &[1.0, 2.0]));
    let recording = desk.gpu.record(0, |r| r.zero(&first).and(r.copy(&x, &y))).unwrap();
    let (longer, whole) = (desk.vector(F32, &[0.0; 3]), desk.vector(I32, &[0.0; 2]));
    let halves = [&x, &stranger].map(|it| it.slice(0, 1).unwrap());
    let closed = desk.vector(F32, &[0.0; 2]);
    closed.close();
    for (bindings, kind, words) in [
        (vec![(&x, &longer)], InvalidArgument, "same type and shape"),
        (vec![(&x, &whole)], InvalidArgument, "same type and shape"),
        (vec![(&stranger, &x)], InvalidArgument, "does not use"),
        (vec![(&x, &stranger), (&x, &stranger)], InvalidArgument, "bound twice"),
        (vec![(&x, &y)], InvalidArgument, "overlaps"),
        (vec![(&halves[0], &halves[1])], InvalidArgument, "bind all that it uses"),
        (vec![(&y, &closed)], InvalidState, "closed"),
    ] {
        assert_fails(desk.ctx.run_with(&recording, &bindings), kind, words);
    }
    assert_fails(Desk::new(Backend::Host).ctx.run(&recording), InvalidArgument, "another device or runtime");
    y.close();
    assert_fails(desk.ctx.run(&recording), InvalidState, "closed");
    assert_eq!(desk.get(&first).values, [1.0, 2.0]);
}

fn a_bad_call_is_refused_as_it_is_recorded(backend: Backend) {
    let desk = Desk::new(backend);
    let (x, square) = (desk.vector(F32, &[1.0; 3]), desk.blank(F32, &[2, 2]));
    let used = || desk.gpu.device(0).unwrap().used_bytes();
    let before = used();
    assert_fails(
        desk.gpu.record(0, |r| r.blas().dot(&x, &x).map(drop)),
        InvalidArgument,
        "cannot be recorded",
    );
    assert_fails(desk.gpu.record(0, |r| r.copy(&x, &square)), InvalidArgument, "number of elements");
    let foreign = Desk::new(Backend::Host);
    assert_fails(
        desk.gpu.record(0, |r| r.zero(&foreign.vector(F32, &[1.0]))),
        InvalidArgument,
        "another device",
    );
    let mut kept = None;
    let failed = desk.gpu.record(0, |r| {
        kept = Some(r.temporary(F32, &[1000])?);
        Err(Error::new(Cancelled, "mine"))
    });
    assert_fails(failed, Cancelled, "mine");
    assert_fails(desk.ctx.zero(&kept.unwrap()), InvalidState, "closed");
    assert_eq!(used(), before);
}

fn captures_and_drains_of_the_device_do_not_disturb_each_other(backend: Backend) {
    let (desk, directory) = (Desk::new(backend), tempfile::tempdir().unwrap());
    let (gpu, pool, input) = (&desk.gpu, &desk.pool, desk.vector(F32, &[1.0]));
    let total = gpu.allocate("total", 0, F32, &[1]).unwrap();
    drop(desk.ctx);
    std::thread::scope(|threads| {
        let adder = threads.spawn(|| {
            for _ in 0..100 {
                let twice =
                    gpu.record(0, |r| (0..2).try_for_each(|_| r.blas().axpy(1.0, &input, &total))).unwrap();
                let ctx = pool.acquire_with(&Owner::this_thread(), &AcquireOptions::new()).unwrap();
                (0..3).for_each(|_| ctx.run(&twice).unwrap());
            }
        });
        while !adder.is_finished() {
            gpu.checkpoint(directory.path()).unwrap();
        }
    });
    assert_eq!(download(&pool.acquire(&Owner::this_thread()).unwrap(), &total).values, [600.0]);
}

#[test]
fn a_run_that_runs_short_halfway_is_not_repeated() {
    let faults = Faults::new();
    let gpu = Runtime::builder().backend(Backend::Host).faults(&faults).open().unwrap();
    let pool = gpu.limited_pool(1, 1).unwrap();
    let ctx = pool.acquire(&Owner::this_thread()).unwrap();
    let [one, total] = [1.0, 0.0].map(|value| upload(&ctx, F32, &[1], &[value]));
    let recording = gpu.record(0, |r| r.blas().axpy(1.0, &one, &total).and(r.zero(&one))).unwrap();
    faults.fail_nth_call_to("zero", 1, OutOfMemory);
    assert_fails(ctx.run(&recording), OutOfMemory, "have been enqueued");
    assert_eq!(download(&ctx, &total).values, [1.0]);
}

#[test]
fn a_recording_stays_on_its_device() {
    let gpu = Runtime::builder().backend(Backend::Host).host_devices(2).open().unwrap();
    let [near, far] = [0, 1].map(|device| gpu.device(device).unwrap().allocate(F32, &[1]).unwrap());
    assert_fails(gpu.record(0, |r| r.copy(&near, &far)), InvalidArgument, "another device");
    let (recording, pool) = (gpu.record(0, |r| r.zero(&near)).unwrap(), gpu.limited_pool(1, 1).unwrap());
    let ctx = pool.current_on(&Owner::this_thread(), 0).unwrap();
    assert_fails(ctx.run_with(&recording, &[(&near, &far)]), InvalidArgument, "device");
}

#[test]
#[ignore = "needs a GPU"]
fn recorded_kernels_take_bound_buffers_and_views_of_them() {
    const ADD: &str =
        r#"extern "C" __global__ void add(const int* x, int* y, int more) { *y += *x + more; }"#;
    let desk = Desk::new(Backend::Cuda);
    let add = desk.gpu.load_kernel("add", KernelSource::Cuda(ADD.into())).unwrap();
    let [x, y, other] = [[1.0, 2.0], [0.0; 2], [10.0, 20.0]].map(|values| desk.vector(I32, &values));
    let recording = desk.gpu.record(0, |r| {
        (0..2).try_for_each(|at| {
            r.launch(
                &launch(&add, [1; 3], [1; 3]).reads(&x.slice(at, 1)?).writes(&y.slice(at, 1)?).value(100),
            )
        })
    });
    let recording = recording.unwrap();
    for _ in 0..RUNS {
        desk.ctx.run(&recording).unwrap();
        desk.ctx.run_with(&recording, &[(&x, &other)]).unwrap();
    }
    assert_eq!(desk.get(&y).values, [4.0 * 211.0, 4.0 * 222.0]);
    let short = desk.gpu.record(0, |r| r.launch(&launch(&add, [1; 3], [1; 3]).reads(&x)));
    assert_fails(short, InvalidArgument, "argument");
}
