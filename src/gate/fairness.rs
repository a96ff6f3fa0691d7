//! Keeps overlapping cuts of small scopes from starving work that spans them.
//!
//! A lease that names no scope needs a moment with no cut at all, which a thousand periodic checkpoints may never
//! leave. So if such work is held, waits until all the cuts of that moment have ended, and is at once held by newer
//! ones, further cuts are delayed until it has got through.

use std::time::{Duration, Instant};

/// Work that is refused this soon after its cuts have ended is taken to be the same work.
const SAME_WORK: Duration = Duration::from_millis(5);
/// Cuts stand back for this long, or as long as the work has waited, since one of those under way may be slow.
const LEAST_PAUSE: Duration = Duration::from_millis(50);
/// What a woken thread gets to make its call in, after the last cut has ended.
const GAP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Fairness {
    begun: u64,
    active: usize,
    held: Option<HeldWork>,
    pause_until: Option<Instant>,
}

struct HeldWork {
    since: Instant,
    /// The number of the first cut that began after the refusal.
    newer: u64,
    /// How many of the cuts before that are still under way, and when the last of them ended.
    earlier: usize,
    cleared: Option<Instant>,
}

impl Fairness {
    /// How long a cut that is ready to begin should wait.
    pub fn pause(&self) -> Option<Duration> {
        self.pause_until?.checked_duration_since(Instant::now())
    }

    /// Returns the cut's number.
    pub fn begin(&mut self) -> u64 {
        (self.begun, self.active) = (self.begun + 1, self.active + 1);
        self.begun
    }

    pub fn end(&mut self, number: u64) {
        self.active -= 1;
        if let Some(held) = self.held.as_mut().filter(|held| number < held.newer) {
            held.earlier -= 1;
            held.cleared = (held.earlier == 0).then(Instant::now);
        }
        if self.active == 0 && self.pause().is_some() {
            (self.held, self.pause_until) = (None, Some(Instant::now() + GAP));
        }
    }

    /// Notes that a cut has held work which reaches beyond that cut's scope.
    pub fn refuse(&mut self) {
        let mut since = Instant::now();
        match self.held {
            Some(HeldWork { cleared: None, .. }) => return,
            Some(HeldWork { cleared: Some(cleared), since: first, .. }) if cleared.elapsed() < SAME_WORK => {
                self.pause_until = Some(since + first.elapsed().max(LEAST_PAUSE));
                since = first;
            }
            _ => {}
        }
        self.held = Some(HeldWork { since, newer: self.begun + 1, earlier: self.active, cleared: None });
    }
}
