//! `Hooks`: the JVM as a runtime's embedder.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::Arc;

use jni::sys::jvalue;
use parking_lot::Mutex;

use super::convert::Input;
use super::env::{Env, Global};
use super::events::{Event, post};
use crate::gate::Embedder;

/// Holds the runtime's `Hooks` object until it closes, and no longer, so that its class loader can go.
pub(super) struct Jvm(Mutex<Option<Arc<Global>>>);

impl Jvm {
    pub fn new(hooks: Global) -> Arc<Jvm> {
        Arc::new(Jvm(Mutex::new(Some(Arc::new(hooks)))))
    }

    pub fn let_go(&self) {
        let hooks = self.0.lock().take();
        drop(hooks);
    }

    fn ask<T: Input<Raw = super::env::Object>>(
        &self,
        method: &CStr,
        signature: &CStr,
        args: &[jvalue],
    ) -> Option<T> {
        let hooks = self.0.lock().clone()?;
        let answer = Env::attached(|env| T::from_java(env, env.call(hooks.get(), method, signature, args)?));
        answer.inspect_err(|error| log::debug!("the JVM did not answer: {error}")).ok()
    }
}

impl Embedder for Jvm {
    fn gate_changed(&self) {
        post(Event::GateChanged);
    }

    fn collect(&self) {
        post(Event::Collect);
    }

    fn relieve(&self, device: usize, bytes: u64, step: u32, will_wait: bool) -> Option<u32> {
        let args = [
            jvalue { i: device as i32 },
            jvalue { j: bytes as i64 },
            jvalue { i: step as i32 },
            jvalue { z: will_wait },
        ];
        let next: Vec<i32> = self.ask(c"relieve", c"(IJIZ)[I", &args)?;
        next.first().map(|&step| step as u32)
    }

    fn names(&self) -> HashMap<u64, String> {
        let pairs: Vec<String> = self.ask(c"names", c"()[Ljava/lang/String;", &[]).unwrap_or_default();
        pairs.chunks_exact(2).filter_map(|pair| Some((pair[0].parse().ok()?, pair[1].clone()))).collect()
    }
}
