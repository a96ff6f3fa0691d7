//! The graphs that a stream has for work that it runs again and again.

use std::collections::HashMap;

use super::Stream;
use crate::backend::{Enqueue, RawGraph};
use crate::error::{ErrorKind, Result};

const MOST: usize = 64;
/// Another library can break a capture, so one that fails is tried this often.
const TRIES: u32 = 3;

#[derive(Default)]
pub(super) struct Graphs {
    entries: HashMap<Box<[u64]>, CachedGraph>,
    runs: u64,
    /// What was last passed to [`Stream::streak`], and how often in a row.
    latest: (u64, u64),
}

#[derive(Default)]
struct CachedGraph {
    graph: Option<RawGraph>,
    failures: u32,
    last_run: u64,
}

impl Graphs {
    pub fn take_all(&mut self) -> impl Iterator<Item = RawGraph> {
        self.entries.drain().filter_map(|(_, entry)| entry.graph)
    }
}

impl Stream {
    /// How many calls in a row have now passed this `value`.
    pub fn streak(&self, value: u64) -> u64 {
        let (last, count) = &mut self.graphs.lock().latest;
        *count = if std::mem::replace(last, value) == value { *count + 1 } else { 1 };
        *count
    }

    /// Has `enqueue` put its work on this stream, or launches a graph of that work. `key` stands for all of it,
    /// addresses included. A graph costs several runs to make, so only a key that comes again gets one.
    pub fn replay(&self, key: &[u64], enqueue: Enqueue<'_>) -> Result<()> {
        let (Graphs { entries, runs, .. }, device) = (&mut *self.graphs.lock(), self.raw.device);
        *runs += 1;
        let Some(entry) = entries.get_mut(key) else {
            if entries.len() == MOST {
                let oldest = entries.values().map(|entry| entry.last_run).min();
                let evicted = entries.extract_if(|_, entry| Some(entry.last_run) == oldest);
                evicted
                    .filter_map(|(_, entry)| entry.graph)
                    .for_each(|graph| self.driver().destroy_graph(device, graph));
            }
            entries.insert(key.into(), CachedGraph { last_run: *runs, ..CachedGraph::default() });
            return enqueue(self.raw);
        };
        entry.last_run = *runs;
        if entry.graph.is_none() && entry.failures < TRIES {
            match self.driver().capture(device, enqueue) {
                Ok(graph) => entry.graph = graph,
                Err(error) if error.kind() == ErrorKind::Fatal => return Err(error),
                Err(error) => {
                    log::debug!("a recording runs call by call: {error}");
                    entry.failures += 1;
                }
            }
        }
        entry.graph.map_or_else(|| enqueue(self.raw), |graph| self.driver().launch_graph(self.raw, graph))
    }
}
