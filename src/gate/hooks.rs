//! What the gate needs from those around it: the embedder above, and the pools whose leases it counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Touch;

/// The program that hosts the runtime: a JVM, or plain Rust. No hook is called under a lock.
pub(crate) trait Embedder: Send + Sync + 'static {
    /// Callers that were told `WouldBlock` should call again. Must not block.
    fn gate_changed(&self) {}

    /// Asks for one garbage collection, in case leases or buffers leaked. Must not block.
    fn collect(&self) {}

    /// Tries one way to free `bytes` on a device, such as collecting garbage or calling the application. `step` starts
    /// at 0. Returns the step for next time if the allocation is worth trying again. `will_wait` says that the request
    /// goes on waiting after the last step, rather than failing.
    fn relieve(&self, _device: usize, _bytes: u64, _step: u32, _will_wait: bool) -> Option<u32> {
        None
    }

    /// What the embedder calls its owners and callers, by id. For messages only.
    fn names(&self) -> HashMap<u64, String> {
        HashMap::new()
    }
}

/// Spaces out garbage collections that find nothing.
#[derive(Default)]
pub(crate) struct Backoff {
    last: Option<Instant>,
    pause: Duration,
}

impl Backoff {
    /// Whether a collection may be asked for now. Each yes doubles the pause before the next.
    pub fn is_due(&mut self) -> bool {
        let due = self.last.is_none_or(|last| last.elapsed() >= self.pause);
        if due {
            (self.last, self.pause) = (
                Some(Instant::now()),
                (self.pause * 2).clamp(Duration::from_secs(1), Duration::from_secs(64)),
            );
        }
        due
    }
}

/// Something that hands out leases.
pub(crate) trait LeaseSource: Send + Sync + 'static {
    /// Adds its open leases. Bindings to threads are not leases.
    fn open_leases(&self, into: &mut Vec<Holding>);

    /// How many leases it has ever granted. The idle timer needs this to notice one that came and went with no call.
    fn leases_granted(&self) -> u64 {
        0
    }

    /// The gate may now admit or refuse someone who is waiting.
    fn gate_changed(&self);

    /// Gives up the scratch memory of the contexts that are in no call.
    fn release_scratch(&self) {}
}

/// An open lease.
#[derive(Clone, Debug)]
pub(crate) struct Holding {
    pub owner: u64,
    /// The name of an owner made in Rust.
    pub name: Option<Arc<str>>,
    /// The callers that acquired it and that last used it; 0 for none.
    pub callers: [u64; 2],
    /// The scopes that it named.
    pub touch: Touch,
    /// It keeps an evictable scope on the device, or has a reservation.
    pub holds_room: bool,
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

    /// Whether it named that scope, or one inside it.
    pub fn names_part_of(&self, prefix: &str) -> bool {
        matches!(&self.touch, Touch::Under(own) if own.iter().any(|own| own.starts_with(prefix)))
    }

    pub fn holds_room_for(&self, ids: &[u64]) -> bool {
        self.holds_room && self.ids().any(|id| ids.contains(&id))
    }

    /// Its owner and its callers.
    pub fn ids(&self) -> impl Iterator<Item = u64> + use<> {
        [self.owner].into_iter().chain(self.callers).filter(|&id| id != 0)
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
        let how = match (&self.touch, self.bound) {
            (Touch::Under(_), _) => format!(" ({})", self.touch),
            (_, true) => " (bound by current())".into(),
            (_, false) => String::new(),
        };
        format!("{name:?} on device {} for {seconds:.1} s{how}", self.device)
    }
}
