//! The CUDA back end, on a stand-in for NVIDIA's driver that ends the process when a rule of cuda.h is broken.
//!
//! A process loads one driver for good, so each test describes machines, and runs itself again on each.

mod cards;
mod conformance;
mod libraries;
mod machine;
mod old_drivers;
mod rules;
mod suspension;

use ctxpool::{AcquireOptions, Backend, Buffer, Builder, DType, Lease, Owner, Pool, Runtime};

use self::machine::Machine;
use crate::alone::child_part;
use crate::matrices::assert_fails;

fn cuda() -> Builder {
    Runtime::builder().backend(Backend::Cuda)
}

/// In the test's own process, runs the test on each machine. There, runs `body` with that machine's name.
fn on_each<const N: usize>(machines: impl FnOnce() -> [(&'static str, Machine); N], body: impl FnOnce(&str)) {
    match child_part() {
        Some(name) => body(&name),
        None => machines().iter().for_each(|(name, machine)| machine.run(name)),
    }
}

fn on(machine: impl FnOnce() -> Machine, body: impl FnOnce()) {
    on_each(|| [("", machine())], |_| body());
}

struct Rig {
    pool: Pool,
    gpu: Runtime,
}

impl Rig {
    fn new(builder: Builder) -> Rig {
        let gpu = builder.open().unwrap();
        Rig { pool: gpu.limited_pool(1, 8).unwrap(), gpu }
    }

    fn lease(&self, device: usize) -> Lease {
        self.pool.acquire_with(&Owner::this_thread(), &AcquireOptions::new().device(device)).unwrap()
    }

    fn put(&self, name: &str, device: usize, shape: &[u64], values: &[f32]) -> Buffer {
        let buffer = self.gpu.get_or_allocate(name, device, DType::F32, shape).unwrap();
        self.lease(device).upload(&buffer, values).unwrap();
        buffer
    }

    fn get(&self, name: &str) -> Vec<f32> {
        let buffer = self.gpu.buffer(name).unwrap();
        let mut values = vec![f32::NAN; buffer.elements() as usize];
        self.lease(buffer.device()).download(&buffer, &mut values).unwrap();
        values
    }

    /// Has cuBLAS square a small matrix.
    fn multiply(&self, device: usize) -> ctxpool::Result<()> {
        let [a, c] =
            ["a", "c"].map(|name| self.put(&format!("{name}{device}"), device, &[2, 2], &[1., 2., 3., 4.]));
        self.lease(device).blas().gemm(&a, &a, &c)?;
        assert_eq!(self.get(&format!("c{device}")), [7., 10., 15., 22.]);
        Ok(())
    }
}

/// Small whole numbers, whose products are exact.
fn values(seed: usize, count: usize) -> Vec<f32> {
    (0..count).map(|at| ((at * 7 + seed) % 11) as f32).collect()
}

/// Calls the driver as another library in the process would, and returns its code.
fn call(function: &str, arguments: &[u64]) -> i32 {
    let mut all = [0; 5];
    all[..arguments.len()].copy_from_slice(arguments);
    // SAFETY: the tests call only functions that take up to five integers or pointers, and give valid pointers.
    unsafe {
        let driver = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1").unwrap());
        let function = driver.get::<unsafe extern "C" fn(u64, u64, u64, u64, u64) -> i32>(function).unwrap();
        function(all[0], all[1], all[2], all[3], all[4])
    }
}

/// Calls a function whose first parameter is for its result.
fn make(function: &str, arguments: &[u64]) -> u64 {
    let mut made = 0u64;
    assert_eq!(call(function, &[&[&raw mut made as u64], arguments].concat()), 0, "{function}");
    made
}

/// Makes a card's primary context current on this thread, and returns it.
fn enter(ordinal: u64) -> u64 {
    let context = make("cuDevicePrimaryCtxRetain", &[ordinal]);
    assert_eq!(call("cuCtxSetCurrent", &[context]), 0);
    context
}
