//! The application's own state, saved at the same cut as its buffers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{ErrorKind, Result, catch_panic, err};
use crate::gate::{Caller, Gate};
use crate::prefix::{ByPrefix, PrefixMap, check_name};
use crate::store::manifest::Blob;

/// The least time that one callback gets before it counts as stuck, however short the cut's timeout.
const PATIENCE: Duration = if cfg!(test) { Duration::from_millis(50) } else { Duration::from_secs(30) };

/// State that lives outside the device and belongs in a checkpoint, such as a step count or a random seed.
///
/// Change it only inside a lease, and it will always agree with the buffers. Both methods run while work is
/// held, with no lock of ctxpool's. They may use the device, unless it is suspended, but not ask for a cut or
/// wait for a task.
pub trait Checkpointable: Send + Sync + 'static {
    /// The state as it is now.
    fn save(&self) -> Result<Vec<u8>>;

    /// Goes back to what [`save`](Self::save) once returned. The buffers have been restored already.
    fn restore(&self, state: &[u8]) -> Result<()>;
}

#[derive(Clone)]
enum StateEntry {
    Owned(Arc<dyn Checkpointable>),
    /// Restored with nobody registered to take it. It goes into later checkpoints as it is.
    Waiting(Arc<[u8]>),
}

/// Registered by full name. Dropping them may run the application's code.
pub(crate) struct Registered(PrefixMap<StateEntry>);

/// By full name. Application objects are never called or dropped under the lock.
#[derive(Default)]
pub(super) struct States(Mutex<PrefixMap<StateEntry>>);

impl States {
    pub fn register(&self, name: &str, owner: Arc<dyn Checkpointable>) -> Result<()> {
        check_name(name)?;
        // The state stays waiting while it is delivered, so a checkpoint meanwhile saves it rather than a blank
        // owner. A restore meanwhile replaces it, and it is delivered again.
        let mut delivered: Option<Arc<[u8]>> = None;
        loop {
            let mut entries = self.0.lock();
            match entries.get(name) {
                Some(StateEntry::Owned(_)) => {
                    return Err(err!(InvalidArgument, "state called {name:?} is registered already"));
                }
                Some(StateEntry::Waiting(state))
                    if !delivered.as_ref().is_some_and(|it| Arc::ptr_eq(it, state)) =>
                {
                    let state = state.clone();
                    drop(entries);
                    call("restore", name, || owner.restore(&state))?;
                    delivered = Some(state);
                }
                _ => {
                    entries.insert(name.into(), StateEntry::Owned(owner));
                    return Ok(());
                }
            }
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.lock().contains_key(name)
    }

    pub fn unregister(&self, name: &str) -> bool {
        let removed = self.0.lock().remove(name);
        removed.is_some()
    }

    pub fn forget_under(&self, prefix: &str) -> Registered {
        Registered(self.0.lock().remove_under(prefix))
    }

    /// The state under `prefix`, by the rest of its name, and the entries that it came from.
    pub fn save(
        &self,
        gate: &Arc<Gate>,
        prefix: &str,
        timeout: Duration,
    ) -> Result<(BTreeMap<String, Blob>, Registered)> {
        let entries = self.0.lock();
        let under = entries.under(prefix);
        let under: BTreeMap<_, _> = under.map(|(name, entry)| (name.clone(), entry.clone())).collect();
        drop(entries);
        let _callback = gate.callback(Caller::current().id, prefix.into());
        let save = |(name, entry): (&Arc<str>, &StateEntry)| {
            let state = match entry {
                StateEntry::Owned(owner) => gate
                    .watching(prefix, timeout.max(PATIENCE), || call("save", name, || owner.save()))?
                    .into(),
                StateEntry::Waiting(state) => state.clone(),
            };
            Ok((name[prefix.len()..].to_owned(), Blob(state)))
        };
        let saved = under.iter().map(save).collect::<Result<_>>()?;
        Ok((saved, Registered(under)))
    }

    /// The full names of those of `earlier` that have gone since, even if the name is in use again.
    pub fn gone<'a>(&self, earlier: &'a Registered) -> Vec<&'a str> {
        let entries = self.0.lock();
        let stays = |name: &str, then: &StateEntry| match (then, entries.get(name)) {
            (StateEntry::Owned(then), Some(StateEntry::Owned(now))) => Arc::ptr_eq(then, now),
            (StateEntry::Owned(_), _) => false,
            (StateEntry::Waiting(_), now) => now.is_some(),
        };
        earlier.0.iter().filter(|(name, then)| !stays(name, then)).map(|(name, _)| &**name).collect()
    }

    pub fn restore(
        &self,
        gate: &Arc<Gate>,
        prefix: &str,
        saved: BTreeMap<String, Blob>,
        timeout: Duration,
    ) -> Result<()> {
        let _callback = gate.callback(Caller::current().id, prefix.into());
        let (mut entries, mut owned) = (self.0.lock(), Vec::new());
        for (name, Blob(state)) in saved {
            let name = format!("{prefix}{name}");
            match entries.get(&*name) {
                Some(StateEntry::Owned(owner)) => owned.push((name, owner.clone(), state)),
                _ => drop(entries.insert(name.into(), StateEntry::Waiting(state))),
            }
        }
        drop(entries);
        owned.iter().try_for_each(|(name, owner, state)| {
            gate.watching(prefix, timeout.max(PATIENCE), || call("restore", name, || owner.restore(state)))
        })
    }
}

fn call<T>(verb: &str, name: &str, callback: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(callback).map_err(|cause| match cause.kind() {
        ErrorKind::Fatal => cause,
        _ => err!(Checkpoint, "the application could not {verb} its state {name:?}: {cause}"),
    })
}

#[cfg(test)]
mod tests {
    use crossbeam_channel::bounded;

    use super::*;
    use crate::checkpoint::{CheckpointOptions, RestoreOptions};
    use crate::{Backend, Coordinator, Runtime, Task};

    /// Waits for a task by way of another thread, where the scheduler cannot see it.
    struct Waiter(Coordinator);

    impl Checkpointable for Waiter {
        fn save(&self) -> Result<Vec<u8>> {
            let (coordinator, (send, receive)) = (self.0.clone(), bounded(1));
            let task = Task::new(|_| Ok(Vec::new()));
            std::thread::spawn(move || send.send(coordinator.submit_task(task).unwrap().wait().value));
            receive.recv_timeout(Duration::from_secs(20)).expect("the task never ended")
        }

        fn restore(&self, _: &[u8]) -> Result<()> {
            self.save().map(drop)
        }
    }

    struct Blank;

    impl Checkpointable for Blank {
        fn save(&self) -> Result<Vec<u8>> {
            Ok(Vec::new())
        }

        fn restore(&self, _: &[u8]) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_callback_that_waits_unseen_for_a_held_task_is_freed_by_that_tasks_failure() {
        let gpu = Runtime::builder().backend(Backend::Host).open().unwrap();
        let (coordinator, directory) = (gpu.coordinator().unwrap(), tempfile::tempdir().unwrap());
        gpu.register("state", Arc::new(Blank)).unwrap();
        gpu.checkpoint(&directory).unwrap();
        gpu.unregister("state").unwrap();
        gpu.register("state", Arc::new(Waiter(coordinator.clone()))).unwrap();

        let saved = gpu.checkpoint_with(&directory, &CheckpointOptions::new().timeout(PATIENCE * 4));
        let restored = gpu.restore_with(&directory, &RestoreOptions::new().timeout(PATIENCE * 4));
        for error in [saved.unwrap_err(), restored.unwrap_err()] {
            assert!(error.to_string().contains("may be waiting for it"), "{error}");
        }
        coordinator.submit_task(Task::new(|_| Ok(()))).unwrap().wait().value.unwrap();
    }
}
