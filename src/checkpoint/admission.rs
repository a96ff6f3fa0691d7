//! Whether a checkpoint may be written, which depends on who asked for it.

use std::num::NonZeroUsize;
use std::path::Path;

use super::CheckpointOptions;
use super::engine::{Engine, ScopeState};
use super::options::{RETAINED, Requester};
use crate::error::{Result, ensure};
use crate::store::manifest::Id;
use crate::store::writer::Writer;

pub(super) struct Admitted {
    pub writer: Writer,
    /// The generation that the new one follows.
    pub previous: Option<Id>,
    /// `None` for the default.
    pub retain: Option<NonZeroUsize>,
}

impl Engine {
    /// Fails now if a checkpoint to this directory would be refused later, when nobody is there to see it.
    pub(super) fn check_directory(
        &self,
        scope: &ScopeState,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<()> {
        let _lock = self.lock(scope, &options.control.afresh())?;
        self.open_writer(scope, directory, options).map(drop)
    }

    /// The checks that come before the cut, under the scope's lock.
    pub(super) fn admit(
        &self,
        scope: &ScopeState,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<Admitted> {
        let requester = options.requester;
        ensure!(
            requester == Requester::Termination || !scope.last.lock().has_begun(),
            Checkpoint,
            "this scope's final checkpoint has been asked for, and none may follow it"
        );
        let (writer, previous) = self.open_writer(scope, directory, options)?;
        ensure!(
            requester != Requester::Operator { continuing: true } || previous.is_some(),
            Checkpoint,
            "the process has not yet saved to {} or restored from it, so it may not have finished starting; \
             nothing was saved",
            writer.root.display()
        );
        let retain = options.retain.or_else(|| match requester {
            Requester::Operator { .. } | Requester::Termination => writer.last_retain(),
            Requester::Program | Requester::Timer { .. } => None,
        });
        let retain = retain.filter(|&count| count != RETAINED).and_then(NonZeroUsize::new);
        Ok(Admitted { writer, previous, retain })
    }

    fn open_writer(
        &self,
        scope: &ScopeState,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<(Writer, Option<Id>)> {
        options.validate()?;
        let writer = Writer::open(directory, options.access(), &self.sweeper)?;
        let previous = writer.check_lineage(|id| scope.history.lock().known.contains(&id));
        Ok((writer, if options.overwrite { previous.unwrap_or(None) } else { previous? }))
    }
}

/// Under the cut: refuses to save a scope that looks half closed or not yet filled, unless someone vouches for it.
pub(super) fn check_content(
    scope: &ScopeState,
    options: &CheckpointOptions,
    had_buffers: bool,
    has_buffers: bool,
    has_state: bool,
) -> Result<()> {
    let (requester, shrinking) = (options.requester, scope.is_shrinking());
    let from_outside = matches!(requester, Requester::Operator { .. });
    if requester == Requester::Program || (from_outside && options.overwrite) {
        return Ok(());
    }
    ensure!(
        !(requester == Requester::Timer { can_wait: true } && shrinking),
        Cancelled,
        "part of the scope has just been closed"
    );
    ensure!(
        has_buffers || !(had_buffers || shrinking),
        Checkpoint,
        "every named buffer of the scope has been closed, so nothing is saved over its last generation; \
         to save it empty, call checkpoint, or from outside set the overwrite option"
    );
    ensure!(
        has_buffers || has_state || !from_outside,
        Checkpoint,
        "the scope has no named buffers and no state, so the process may be starting or ending; nothing was \
         saved. Set the overwrite option to save it empty"
    );
    Ok(())
}
