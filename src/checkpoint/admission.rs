//! Whether a checkpoint may be written, which depends on who asked for it.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use super::CheckpointOptions;
use super::engine::{Engine, ScopeState};
use super::history::WriterStatus;
use super::options::{RETAINED, Requester};
use crate::error::{Result, ensure, err};
use crate::store::claim::claimant;
use crate::store::contract::{Writer, store_at};
use crate::store::manifest::Id;

/// A file lock cannot be awaited with a timeout, so it is tried this often.
const LOCK_POLL: Duration = Duration::from_millis(10);

/// How often a claim is tried while other writers keep coming between the opening and the claim.
const CLAIM_TRIES: usize = 20;

/// A writer, and the generation that its own will follow.
type OpenedWriter = (Box<dyn Writer>, Option<Id>);

pub(super) struct Admitted {
    pub writer: Box<dyn Writer>,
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
        let options = &options.afresh();
        let _lock = self.lock(scope, &options.control)?;
        self.claimed_writer(scope, directory, options, options.overwrite, |(writer, _)| writer.rehearse())
            .map(drop)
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
            requester == Requester::Termination || !scope.final_checkpoint.lock().has_begun(),
            Checkpoint,
            "this scope's final checkpoint has been asked for, and none may follow it"
        );
        // Only a checkpoint that someone asks for now may take back a claim. A periodic or final one got its
        // `overwrite` long before the process that has since replaced this one.
        let is_attended = matches!(requester, Requester::Program | Requester::Operator { .. });
        let check_started = |(writer, previous): &OpenedWriter| {
            ensure!(
                requester != Requester::Operator { continuing: true } || previous.is_some(),
                Checkpoint,
                "the process has not yet saved to {} or restored from it, so it may not have finished starting; \
                 nothing was saved",
                writer.next().root.display()
            );
            Ok(())
        };
        let (writer, previous) =
            self.claimed_writer(scope, directory, options, options.overwrite && is_attended, check_started)?;
        let retain = options.retain.or_else(|| match requester {
            Requester::Operator { .. } | Requester::Termination => writer.last_retain(),
            Requester::Program | Requester::Timer { .. } => None,
        });
        let retain = retain.filter(|&count| count != RETAINED).and_then(NonZeroUsize::new);
        Ok(Admitted { writer, previous, retain })
    }

    /// Opens the directory and, if `check` agrees, claims it.
    fn claimed_writer(
        &self,
        scope: &ScopeState,
        directory: &Path,
        options: &CheckpointOptions,
        may_take_back: bool,
        check: impl Fn(&OpenedWriter) -> Result<()>,
    ) -> Result<OpenedWriter> {
        for _ in 0..CLAIM_TRIES {
            let mut opened = self.open_writer(scope, directory, options, may_take_back)?;
            check(&opened)?;
            if claim(scope, &mut *opened.0, opened.1, options)? {
                return Ok(opened);
            }
        }
        Err(err!(
            Checkpoint,
            "other writers keep saving to {}; give each process and scope its own directory",
            directory.display()
        ))
    }

    fn open_writer(
        &self,
        scope: &ScopeState,
        directory: &Path,
        options: &CheckpointOptions,
        may_take_back: bool,
    ) -> Result<OpenedWriter> {
        options.validate()?;
        let writer_status = |root: &Path| scope.history.lock().writer_status.get(root).copied();
        // A scope that has claimed or restored the directory waits for the lock, which the writer that it replaces may
        // hold for one last save. Any other is refused at once.
        let give_up_at = Instant::now().checked_add(self.timeout(&options.control));
        let wait = |root: &Path| {
            let has_the_right = match writer_status(root) {
                Some(WriterStatus::Claimed(_)) => claimant(root) == Some(scope.id),
                other => other.is_some(),
            };
            let waits = has_the_right && give_up_at.is_none_or(|at| Instant::now() < at);
            if waits {
                scope.check_open().and_then(|()| options.control.check_waiting())?;
                std::thread::sleep(LOCK_POLL);
            }
            Ok(waits)
        };
        let is_from_outside = matches!(options.requester, Requester::Operator { .. });
        let latest = scope.history.lock().access.filter(|_| is_from_outside);
        let mut writer =
            store_at(directory)?.writer(latest.unwrap_or(options.access()), &self.sweeper, &wait)?;
        let (chosen, replacing, is_fenced) = match writer_status(&writer.next().root) {
            Some(WriterStatus::Follows(other)) => (None, Some(other), false),
            Some(WriterStatus::Claimed(chosen)) => {
                (chosen, None, writer.claimant().is_some_and(|it| it != scope.id))
            }
            None => (None, None, false),
        };
        writer.next_mut().compresses = options.compress;
        if is_from_outside {
            writer.next_mut().compresses = writer.was_compressed();
            writer.next_mut().access =
                chosen.or_else(|| writer.last_access()).unwrap_or(writer.next().access);
        }
        ensure!(
            !is_fenced || may_take_back,
            Checkpoint,
            "a newer writer has claimed {}, so this scope may no longer save there. If that was not its \
             replacement, restore from it, use another directory, or call checkpoint with the overwrite option",
            writer.next().root.display()
        );
        let previous = check_lineage(&*writer, |id| scope.history.lock().known.contains(&id), replacing);
        Ok((writer, if options.overwrite { previous.unwrap_or(None) } else { previous? }))
    }
}

/// Refuses a directory whose newest generation the caller does not know, unless the writer that it is `replacing`
/// added that. Returns that generation's identity.
fn check_lineage(
    writer: &dyn Writer,
    is_known: impl Fn(Id) -> bool,
    replacing: Option<Id>,
) -> Result<Option<Id>> {
    let (id, newest) = (writer.last_id()?, writer.next().number - 1);
    ensure!(
        newest == 0 || id.is_some_and(is_known) || (replacing.is_some() && writer.last_writer() == replacing),
        Checkpoint,
        "{} already holds generation {newest}, which this scope neither wrote nor restored from, or which \
         is damaged; restore it first, use another directory, or set the overwrite option",
        writer.next().root.display()
    );
    Ok(id)
}

/// Makes the scope the directory's writer, which goes on from `previous`. False as in [`Writer::claim`].
fn claim(
    scope: &ScopeState,
    writer: &mut dyn Writer,
    previous: Option<Id>,
    options: &CheckpointOptions,
) -> Result<bool> {
    if !writer.claim(scope.id)? {
        return Ok(false);
    }
    let mut history = scope.history.lock();
    let chosen = (!matches!(options.requester, Requester::Operator { .. })).then_some(writer.next().access);
    let earlier = match history.writer_status.get(&writer.next().root) {
        Some(WriterStatus::Claimed(earlier)) => *earlier,
        _ => None,
    };
    history.writer_status.insert(writer.next().root.clone(), WriterStatus::Claimed(chosen.or(earlier)));
    history.access = chosen.or(history.access);
    history.known.extend(previous);
    Ok(true)
}

/// Under the cut: refuses to save a scope that looks half closed or not yet filled, unless the program itself asked, or
/// an operator set `overwrite`.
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
