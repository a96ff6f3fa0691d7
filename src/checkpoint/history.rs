//! What a scope remembers from one save to the next: its buffers, the generations that it may follow, and the
//! shards that it may link to.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::layout::{BufferList, Layout};
use crate::memory::{Buffer, Names};
use crate::store::fs::Access;
use crate::store::manifest::{BufferRecord, Id};
use crate::store::retention::SparedGenerations;

/// How many directories a scope can take turns among and still save incrementally to each.
const BASES: usize = 4;

#[derive(Default)]
pub(super) struct History {
    /// The generations that this scope wrote or restored from, less those that it has since written over.
    pub known: HashSet<Id>,
    /// By directory. See the note on fencing in [`crate::store::claim`].
    pub writer_status: HashMap<PathBuf, WriterStatus>,
    /// Who the program last let read a checkpoint.
    pub access: Option<Access>,
    /// By device, how much had changed at the latest save that had files to compare with. Empty until then.
    pub changed_bytes: Vec<u64>,
    /// A buffer was once written, undeclared, during a snapshot's copy. Its later checkpoints hold work until the copy
    /// has finished.
    pub was_overtaken: bool,
    /// The latest first.
    bases: VecDeque<Base>,
    buffer_list: Arc<BufferList>,
    /// The list in name order, and the version of the registry that it is true of.
    by_name: Vec<Arc<BufferRecord>>,
    version: Option<u64>,
}

#[derive(Clone, Copy)]
pub(super) enum WriterStatus {
    /// The scope restored the newest generation while this other writer had the claim, and so may replace that writer.
    Follows(Id),
    /// The scope has claimed the directory. The value is the access that the program chose for it, if any.
    Claimed(Option<Access>),
}

/// The generation that a scope last wrote to a directory or restored from it.
#[derive(Clone)]
pub(super) struct Base {
    pub root: PathBuf,
    pub number: u64,
    pub layout: Layout,
    pub spared: Arc<Mutex<SparedGenerations>>,
}

impl History {
    /// The scope's buffers now. Costs nothing unless a name has come or gone somewhere in the runtime, and is
    /// the same object as last time unless that was in this scope.
    pub fn buffer_list(&mut self, names: &Names, prefix: &str) -> Arc<BufferList> {
        let version = Some(names.version());
        if std::mem::replace(&mut self.version, version) == version {
            return self.buffer_list.clone();
        }
        let before = std::mem::take(&mut self.by_name);
        let (mut old, mut kept) = (before.iter().peekable(), 0);
        for buffer in names.under(prefix) {
            let name = &buffer.name().unwrap_or_default()[prefix.len()..];
            while old.next_if(|record| *record.name < *name).is_some() {}
            let same = old.next_if(|record| *record.name == *name && describes(record, &buffer));
            kept += usize::from(same.is_some());
            self.by_name.push(same.cloned().unwrap_or_else(|| record(name, &buffer)));
        }
        if kept != before.len() || kept != self.by_name.len() {
            self.buffer_list = Arc::new(BufferList::new(self.by_name.clone()));
        }
        self.buffer_list.clone()
    }

    /// Where a save to `root` starts from. A new directory borrows the latest layout, without its files.
    pub fn base(&self, root: &Path) -> Base {
        self.bases.iter().find(|base| base.root == root).cloned().unwrap_or_else(|| {
            let mut layout = self.bases.front().map(|base| base.layout.clone()).unwrap_or_default();
            layout.forget_files();
            Base { root: root.to_owned(), number: 0, layout, spared: Arc::default() }
        })
    }

    pub fn remember(&mut self, base: Base) {
        self.bases.retain(|other| other.root != base.root);
        self.bases.push_front(base);
        self.bases.truncate(BASES);
    }
}

fn describes(record: &BufferRecord, buffer: &Buffer) -> bool {
    (record.address, record.device, record.group, record.dtype, &record.shape[..])
        == (buffer.span().address, buffer.device(), group(buffer), buffer.dtype(), buffer.shape())
}

/// Its region's id, or 0. A shard is read from one place, and each region may be in another.
fn group(buffer: &Buffer) -> u64 {
    buffer.region().map_or(0, |region| region.id)
}

fn record(name: &str, buffer: &Buffer) -> Arc<BufferRecord> {
    Arc::new(BufferRecord {
        name: name.into(),
        dtype: buffer.dtype(),
        shape: buffer.shape().to_vec(),
        device: buffer.device(),
        address: buffer.span().address,
        bytes: buffer.size_bytes(),
        group: group(buffer),
    })
}
