//! `NativeAllocator`: a scope's memory for another library.

use std::sync::Arc;

use jni::sys::jvalue;

use super::bridge::code;
use super::compute::buffers;
use super::convert::device_index;
use super::env::Object;
use super::handles::{Table, input_by_handle};
use super::pool::context;
use crate::allocator::{Purpose, ScopeAllocator};
use crate::error::{Detail, err};
use crate::memory::Use;
use crate::runtime::Scope;

static ALLOCATORS: Table<Arc<ScopeAllocator>> = Table::new("the allocator");

input_by_handle!(Arc<ScopeAllocator>, ALLOCATORS);

natives! { NativeAllocator;
    plain fn open(scope: Scope, device: i32) -> u64 {
        Ok(ALLOCATORS.insert(Arc::new(scope.allocator(device_index(device)?)?)))
    }

    plain fn id(allocator: Arc<ScopeAllocator>) -> u64 {
        Ok(allocator.id())
    }

    plain fn functions() -> u64 {
        Ok(std::ptr::from_ref(ScopeAllocator::functions()) as u64)
    }

    plain fn mostForARun(allocator: Arc<ScopeAllocator>) -> u64 {
        Ok(allocator.most_for_a_run())
    }

    plain fn partitionStream(allocator: Arc<ScopeAllocator>) -> u64 {
        Ok(allocator.partition_stream()?.unwrap_or(0))
    }

    /// A negative `load_bytes` makes it an ordinary run. Returns the peak bytes. A refusal is passed to `attempt`
    /// rather than thrown: Java answers a thrown shortage by calling again under the same lease, and has to give the
    /// lease up first.
    gated fn run[env](
        pool: u64,
        token: u64,
        allocator: Arc<ScopeAllocator>,
        load_bytes: i64,
        reads: Vec<i64>,
        writes: Vec<i64>,
        attempt: Object,
    ) -> u64 {
        let (reads, writes) = (buffers(&reads)?, buffers(&writes)?);
        let uses: Vec<Use> = reads.iter().map(|it| it.read()).chain(writes.iter().map(|it| it.write())).collect();
        let purpose = u64::try_from(load_bytes).map_or(Purpose::Run, |expected_bytes| Purpose::Load { expected_bytes });
        let call = || match env.call(attempt, c"enter", c"()Ljava/lang/Throwable;", &[])?.is_null() {
            true => Ok(()),
            false => Err(err!(Cancelled, "the library's call failed")),
        };
        let (outcome, report) = allocator.enter(&context(pool, token)?, purpose, &uses, call)?;
        env.check()?;
        if let Some(refusal) = report.refusal.filter(|_| outcome.is_err()) {
            let short = if let Detail::Shortage { bytes, .. } = refusal.error.detail() { bytes } else { 0 };
            let [short, needed, awaitable] =
                [short, refusal.needed_bytes, refusal.awaitable_bytes].map(|bytes| jvalue { j: bytes as i64 });
            let message = env.new_string(&refusal.error.to_string())?.value();
            let arguments = [jvalue { i: code(&refusal.error) }, message, short, needed, awaitable];
            env.call(attempt, c"refused", c"(ILjava/lang/String;JJJ)Ljava/lang/Object;", &arguments)?;
        }
        Ok(report.peak_bytes)
    }

    gated fn tearDown[env](allocator: Arc<ScopeAllocator>, teardown: Object) {
        let mut outcome = Ok(Object::NULL);
        allocator.tear_down(&mut || outcome = env.call(teardown, c"enter", c"()Ljava/lang/Throwable;", &[]))?;
        outcome.map(drop)
    }

    plain fn forget(handle: u64) {
        ALLOCATORS.remove(handle);
        Ok(())
    }
}
