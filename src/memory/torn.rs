//! The scopes whose state may be a mixture of two moments, and must not be saved.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::ScopeSet;
use crate::error::{Result, err};
use crate::gate::Touch;
use crate::prefix::{ByPrefix, PrefixMap};

/// What stopped halfway, from the easiest to mend to the hardest. A scope keeps the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Overwriter {
    Load,
    Restore,
    Step,
}

#[derive(Default)]
pub(crate) struct TornScopes(Mutex<PrefixMap<Overwriter>>);

impl TornScopes {
    pub fn mark(&self, prefix: &Arc<str>, by: Overwriter) {
        self.0.lock().entry(prefix.clone()).and_modify(|earlier| *earlier = by.max(*earlier)).or_insert(by);
    }

    /// Marks what a lease could write. A scope that has closed is left out, or its mark would pass to the next of its
    /// name.
    pub fn mark_leased(&self, named: Option<&ScopeSet>) {
        let mut torn = self.0.lock();
        match named.filter(|set| set.touch != Touch::Everything) {
            None => _ = torn.insert("".into(), Overwriter::Step),
            Some(set) => {
                let open = set.members.iter().filter(|(_, closed)| !closed.load(SeqCst));
                torn.extend(open.map(|(prefix, _)| (prefix.clone(), Overwriter::Step)));
            }
        }
    }

    pub fn clear_under(&self, prefix: &str) {
        self.0.lock().remove_under(prefix);
    }

    /// Clears the marks under `prefix` after a restore, except those of inner scopes that it `brought` nothing for.
    pub fn clear_restored(&self, prefix: &str, brought: impl Fn(&str) -> bool) {
        self.0.lock().retain(|scope, _| {
            scope.strip_prefix(prefix).is_none_or(|inner| !inner.is_empty() && !brought(inner))
        });
    }

    /// After a load that has succeeded.
    pub fn clear_failed_load(&self, prefix: &str) {
        let mut torn = self.0.lock();
        if torn.get(prefix) == Some(&Overwriter::Load) {
            torn.remove(prefix);
        }
    }

    /// Fails if the scope is torn, or one around or inside it is.
    pub fn check_whole(&self, prefix: &str) -> Result<()> {
        let torn = self.0.lock();
        let Some((scope, by)) = torn.related(prefix).next() else { return Ok(()) };
        let scope = scope.strip_suffix('/').map_or("the runtime".into(), |name| format!("scope {name:?}"));
        let (what, cure) = match by {
            Overwriter::Load => {
                (format!("a load into {scope} failed after it had begun to overwrite"), "load")
            }
            Overwriter::Restore => {
                (format!("a restore into {scope} failed after it had begun to overwrite"), "restore")
            }
            Overwriter::Step => (format!("a step on {scope} failed halfway"), "restore"),
        };
        Err(err!(
            Checkpoint,
            "{what}, so its state may be a mixture; nothing is saved until a {cure} succeeds, or it is marked whole"
        ))
    }
}
