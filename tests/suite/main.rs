//! The conformance suite: what users can count on, on both back ends. One module for each topic.

/// Runs each of a module's `fn(Backend)` as `host::name`, and as `cuda::name` where there is a GPU.
macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod host {
            $(#[test] fn $test() { super::$test(ctxpool::Backend::Host) })+
        }
        mod cuda {
            $(#[test] #[ignore = "needs a GPU"] fn $test() { super::$test(ctxpool::Backend::Cuda) })+
        }
    };
}

mod alone;
mod blas;
mod checkpoint;
mod control;
mod devices;
mod kernels;
mod layers;
mod matrices;
mod memory;
mod model;
mod pools;
mod recordings;
mod solver;
mod stand_in;
