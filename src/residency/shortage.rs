//! Requests that no eviction can meet: whether they wait, ask the application, or fail.

use std::sync::Arc;
use std::time::Duration;

use super::amounts::Amounts;
use super::estimate::RoomEstimate;
use super::plan::Planning;
use crate::error::{Bytes, Error, Result, err};
use crate::gate::Backoff;
use crate::memory::{Goal, PressureStage, Queued, RequestTerms, Verdict};

/// After this long, or half its timeout, a request asks for a garbage collection, in case leaked buffers have its room.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl Planning<'_> {
    /// The verdict on a request that no eviction can meet. `could_have` is the most room that there could be, and
    /// `stuck` is why a region that would have helped could not leave.
    pub fn short(
        &mut self,
        request: &Arc<Queued>,
        estimate: &RoomEstimate,
        need: &Amounts,
        mut could_have: Amounts,
        wakes: bool,
        stuck: Option<Error>,
    ) -> Result<Verdict> {
        let terms = &request.terms;
        let (device, bytes) = could_have.shortage(need).or(terms.need.room).unwrap_or_default();
        let mut error = self.heap(device).no_room(bytes);
        if let Some(stuck) = stuck {
            error = error.during(stuck);
        }
        if terms.impatient && self.pager.memory.shared.names.has_regions() {
            error = error
                .during("no idle scope can leave, and a lease that holds room does not wait for a busy one");
        }
        if let Some(kept) = self
            .pager
            .regions
            .oldest_first()
            .find(|region| region.status().kept && region.share_on(device).bytes > 0)
        {
            error = error.during(format_args!("scope {:?} is pinned, so it cannot leave", kept.name()));
        }
        if wakes {
            error = error.during(format_args!("cannot wake {}", names(terms)));
        }
        let pressure = request.progress.lock().pressure;
        if terms.goal == Goal::Call {
            return Ok(Verdict::Short(error));
        }
        if pressure == PressureStage::Unasked && !self.planner.relieving {
            self.pager.report_pressure(self.planner, request);
        }
        could_have += &estimate.anonymous;
        let (may_pass, waited) = (could_have.covers(need), terms.since.elapsed());
        if may_pass && waited >= LONG_WAIT.min(terms.timeout / 2) {
            self.suspect_leaks();
        }
        // A request for a reservation alone never gives up here, since buffers may yet be closed. A wake waits too, if
        // freeing the anonymous buffers would make its room.
        let gives_up =
            wakes && (terms.impatient || !may_pass || (terms.goal != Goal::Lease && waited >= terms.timeout));
        if gives_up && pressure == PressureStage::Asked { Err(error) } else { Ok(Verdict::Short(error)) }
    }

    /// Fails a request for more than a device could ever hold.
    pub fn check_possible(&self, terms: &RequestTerms) -> Result<()> {
        for heap in (0..self.devices()).map(|device| self.heap(device)) {
            let scopes: u64 =
                terms.need.regions.iter().map(|region| region.share_on(heap.index).blocks).sum();
            let more =
                terms.need.room.filter(|&(device, _)| device == heap.index).map_or(0, |(_, bytes)| bytes);
            if scopes > 0 && scopes + more > heap.capacity() {
                let beside =
                    if more > 0 { format!(", with {} beside it", Bytes(more)) } else { String::new() };
                return Err(err!(
                    OutOfMemory,
                    "device {} can never hold the {} of {}{beside}: its buffers can take {} at most",
                    heap.index,
                    Bytes(scopes),
                    names(terms),
                    Bytes(heap.capacity())
                ));
            }
        }
        Ok(())
    }

    fn suspect_leaks(&mut self) {
        let memory = &self.pager.memory;
        let leaks = memory.open_heaps().map(|heap| heap.leaks()).sum();
        if std::mem::replace(&mut self.planner.leaks, leaks) != leaks {
            self.planner.collections = Backoff::default();
        }
        if self.planner.collections.is_due() {
            memory.shared.gate.embedder().collect();
        }
    }
}

fn names(terms: &RequestTerms) -> String {
    crate::gate::Touch::under(terms.need.regions.iter().map(|region| region.prefix.clone())).to_string()
}
