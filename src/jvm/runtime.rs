//! `NativeRuntime`: runtimes, their devices and their scopes.

use std::sync::Arc;

use super::buffer::BUFFERS;
use super::convert::{Shape, device_index};
use super::embedder::Jvm;
use super::env::Object;
use super::handles::{Registry, Table, input_by_handle};
use crate::backend::Backend;
use crate::dtype::DType;
use crate::memory::Init;
use crate::runtime::{Builder, Origin, Runtime, Scope, ScopeOptions};

/// An open runtime, and what the bridge keeps with it.
pub(super) struct Hosted {
    pub runtime: Runtime,
    jvm: Arc<Jvm>,
    #[cfg(feature = "testing")]
    pub faults: Option<crate::testing::Faults>,
}

pub(super) static RUNTIMES: Registry<Hosted> = Registry::new("the runtime");
pub(super) static SCOPES: Table<Scope> = Table::new("the scope");

input_by_handle!(Arc<Hosted>, RUNTIMES);
input_by_handle!(Scope, SCOPES);

pub(super) fn init(zeros: bool) -> Init {
    if zeros { Init::Zeros } else { Init::Anything }
}

natives! { NativeRuntime;
    /// `chosen` and `properties` are keys and values in turn. `faulty` is for tests.
    plain fn open[env](chosen: Vec<String>, properties: Vec<String>, hooks: Object, faulty: bool) -> u64 {
        let mut builder = Builder::default();
        for (source, pairs) in [(Origin::Builder, chosen), (Origin::Property, properties)] {
            builder = pairs.chunks_exact(2).fold(builder, |builder, pair| builder.set_from(source, &pair[0], &pair[1]));
        }
        crate::error::ensure!(cfg!(feature = "testing") || !faulty, Unsupported, "this build cannot inject faults");
        #[cfg(feature = "testing")]
        let faults = faulty.then(crate::testing::Faults::new);
        #[cfg(feature = "testing")]
        let builder = faults.iter().fold(builder, Builder::faults);
        let jvm = Jvm::new(env.global(hooks)?);
        let runtime = builder.open_in(jvm.clone())?;
        super::checkpoints::report_checkpoints(&runtime);
        super::residency::report_moves(&runtime);
        Ok(RUNTIMES.insert(Hosted {
            runtime,
            jvm,
            #[cfg(feature = "testing")]
            faults,
        }))
    }

    /// Whether it is on CUDA, detects leaks and wants JMX, then each device's ordinal and memory.
    plain fn facts(hosted: Arc<Hosted>) -> Vec<i64> {
        let (runtime, settings) = (&hosted.runtime, &hosted.runtime.core().settings);
        let flags = [runtime.backend() == Backend::Cuda, settings.leak_detection, !settings.no_jmx].map(i64::from);
        let devices = runtime.devices().iter().flat_map(|device| [device.ordinal() as i64, device.total_bytes() as i64]);
        Ok(flags.into_iter().chain(devices).collect())
    }

    plain fn deviceNames(hosted: Arc<Hosted>) -> Vec<String> {
        Ok(hosted.runtime.devices().iter().map(|device| device.name().to_owned()).collect())
    }

    /// Fails where a cut or a close would wait for the caller itself.
    gated fn checkMayCut(hosted: Arc<Hosted>) {
        hosted.runtime.core().gate.check_may_cut()
    }

    plain fn close(handle: u64) {
        let hosted = RUNTIMES.get(handle)?;
        hosted.runtime.close()?;
        RUNTIMES.remove(handle);
        BUFFERS.drop_shells();
        hosted.jvm.let_go();
        Ok(())
    }

    gated fn trim(hosted: Arc<Hosted>) -> u64 {
        hosted.runtime.trim()
    }

    gated fn freeBytes(hosted: Arc<Hosted>, device: i32) -> u64 {
        hosted.runtime.device(device_index(device)?)?.free_bytes()
    }

    plain fn memoryStats(hosted: Arc<Hosted>, device: i32) -> Vec<i64> {
        let device = hosted.runtime.device(device_index(device)?)?;
        let (stats, frees) = (device.memory_stats(), device.heap().usage().frees);
        let figures = [stats.used_bytes, stats.named_bytes, stats.buffers, stats.mapped_bytes, stats.limit_bytes, stats.room_bytes, frees, device.heap().shared.host.live_bytes()];
        Ok(figures.map(|figure| figure as i64).to_vec())
    }

    plain fn rootScope(hosted: Arc<Hosted>) -> u64 {
        Ok(SCOPES.insert(Scope::clone(&hosted.runtime)))
    }

    plain fn scope(parent: Scope, name: String) -> u64 {
        Ok(SCOPES.insert(parent.scope(&name)?))
    }

    plain fn scopeWith(parent: Scope, name: String, evictable: bool, drain_device: bool) -> u64 {
        Ok(SCOPES.insert(parent.scope_with(&name, &ScopeOptions::new().evictable(evictable).drain_device(drain_device))?))
    }

    plain fn scopes(scope: Scope) -> Vec<i64> {
        Ok(scope.scopes()?.into_values().map(|scope| SCOPES.insert(scope) as i64).collect())
    }

    plain fn scopeName(scope: Scope) -> String {
        Ok(scope.name().to_owned())
    }

    plain fn scopeBytes(scope: Scope) -> u64 {
        scope.size_bytes()
    }

    plain fn stopWaiting(caller: u64, runtime: u64) {
        RUNTIMES.get(runtime).iter().for_each(|hosted| hosted.runtime.core().memory.shared.stop_waiting(caller));
        Ok(())
    }

    plain fn isScopeClosed(handle: u64) -> bool {
        Ok(!SCOPES.get(handle).is_ok_and(|scope| scope.check_open().is_ok()))
    }

    plain fn closeScope(handle: u64) {
        SCOPES.get(handle).map_or(Ok(()), |scope| super::checkpoints::having_waited(|| scope.close()))
    }

    plain fn forgetScope(handle: u64) {
        SCOPES.remove(handle);
        Ok(())
    }

    gated fn allocate(scope: Scope, name: String, device: i32, dtype: DType, shape: Shape, zeros: bool, or_get: bool) -> u64 {
        Ok(BUFFERS.insert(scope.named(&name, device_index(device)?, dtype, &shape.0, init(zeros), or_get)?))
    }

    plain fn buffer(scope: Scope, name: String) -> u64 {
        Ok(BUFFERS.insert(scope.buffer(&name)?))
    }

    plain fn buffers(scope: Scope) -> Vec<i64> {
        Ok(scope.buffers()?.into_values().map(|buffer| BUFFERS.insert(buffer) as i64).collect())
    }
}
