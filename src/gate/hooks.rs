//! What the gate needs from those around it: the embedder above, and the pools whose leases it counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// The program that hosts the runtime: a JVM, or plain Rust. No hook is called under a lock.
pub(crate) trait Embedder: Send + Sync + 'static {
    /// Callers that were told `WouldBlock` should call again. Must not block.
    fn gate_changed(&self) {}

    /// Asks for one garbage collection, in case leases or buffers leaked. Must not block.
    fn collect(&self) {}

    /// Takes one step, starting from 0, to free `bytes` on a device. Returns the next step if the
    /// allocation is worth trying again.
    fn relieve(&self, _device: usize, _bytes: u64, _step: u32) -> Option<u32> {
        None
    }

    /// What the embedder calls its owners and callers, by id. For messages only.
    fn names(&self) -> HashMap<u64, String> {
        HashMap::new()
    }
}

/// Something that hands out leases.
pub(crate) trait LeaseSource: Send + Sync + 'static {
    /// Adds its open leases. Bindings to threads are not leases.
    fn open_leases(&self, into: &mut Vec<Holding>);

    /// The gate may now admit or refuse someone who is waiting.
    fn gate_changed(&self);
}

/// An open lease.
#[derive(Clone, Debug)]
pub(crate) struct Holding {
    pub owner: u64,
    /// The name of an owner made in Rust.
    pub name: Option<Arc<str>>,
    /// The callers that acquired it and that last used it; 0 for none.
    pub callers: [u64; 2],
    /// The prefix of the scope that it named.
    pub scope: Option<Arc<str>>,
    pub device: usize,
    /// A binding rather than a lease. Only reports list those.
    pub bound: bool,
    pub age: Duration,
}

impl Holding {
    /// The one caller that it belongs to: the last to use it, or else the one that acquired it.
    pub fn holder(&self) -> u64 {
        let [acquirer, user] = self.callers;
        if user == 0 { acquirer } else { user }
    }

    /// Lists the oldest few, as `"worker-3" on device 0 for 12.3 s`.
    pub fn describe(holdings: &mut [Holding], most: usize, embedder: &dyn Embedder) -> String {
        holdings.sort_by_key(|holding| std::cmp::Reverse(holding.age));
        let names = embedder.names();
        let mut parts: Vec<String> = holdings.iter().take(most).map(|holding| holding.line(&names)).collect();
        if holdings.len() > most {
            parts.push(format!("and {} more", holdings.len() - most));
        }
        if parts.is_empty() { "nobody".into() } else { parts.join(", ") }
    }

    pub fn owner_name(&self, names: &HashMap<u64, String>) -> String {
        match (&self.name, names.get(&self.owner)) {
            (Some(name), _) => name.to_string(),
            (None, Some(name)) => name.clone(),
            (None, None) => format!("owner {:#x}", self.owner),
        }
    }

    pub fn line(&self, names: &HashMap<u64, String>) -> String {
        let (name, seconds) = (self.owner_name(names), self.age.as_secs_f64());
        let how = match (&self.scope, self.bound) {
            (Some(scope), _) => format!(" (scope {:?})", scope.strip_suffix('/').unwrap_or(scope)),
            (None, true) => " (bound by current())".into(),
            (None, false) => String::new(),
        };
        format!("{name:?} on device {} for {seconds:.1} s{how}", self.device)
    }
}
