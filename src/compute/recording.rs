//! Calls that are recorded once as values, and then run as one piece of work.
//!
//! On CUDA a run is a graph, which has its addresses built in. Threads take turns on a context, each with buffers of
//! its own, so small bound buffers are *staged*: copied to the context's scratch before the calls, and back after
//! them. Then one graph serves every binding. Bindings that stay the same get a graph of their own, with no copies.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::op::{Op, Target};
use super::{Blas, Launch};
use crate::backend::{Backend, Library, RawStream, Span, Transfer};
use crate::context::{Submit, Work};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::gate::{Touch, fresh_id};
use crate::memory::{Buffer, Device, Init, Kind, Use, block_size};

/// Up to this, the temporaries lie in the context's scratch, whose address is the same at every run.
const IN_SCRATCH: u64 = 8 << 20;
/// The most that a run stages. Copying it takes about as long as a launch.
const MOST_STAGED: u64 = 2 << 20;
/// Bindings count as staying the same once a context has seen them this often in a row.
const STEADY_RUNS: u64 = 16;

/// Takes the calls of a [`Recording`], checks them, and runs none.
pub struct Recorder {
    device: Device,
    /// `None` once the recording has been made.
    script: Mutex<Option<Script>>,
}

/// Calls that any context of their device can [run](crate::Context::run) at once. Cheap to clone.
#[derive(Clone)]
pub struct Recording {
    id: u64,
    device: Device,
    script: Arc<Script>,
}

#[derive(Default)]
struct Script {
    steps: Vec<Step>,
    slots: Vec<Slot>,
    /// By [identity](Buffer::identity).
    slot_of: HashMap<usize, usize>,
    workspace_bytes: u64,
    temporary_bytes: u64,
}

struct Step {
    op: Op<'static>,
    slots: SmallVec<[usize; 4]>,
}

/// A buffer that the calls use, with its views.
struct Slot {
    buffer: Buffer,
    /// Covers all that they use of it.
    used: Span,
    writes: bool,
    /// Its offset among the temporaries, if it is one.
    temporary: Option<u64>,
}

impl Script {
    fn note(&mut self, buffer: &Buffer, writes: bool) -> usize {
        let (index, span) =
            (*self.slot_of.entry(buffer.identity()).or_insert(self.slots.len()), buffer.span());
        if index == self.slots.len() {
            self.slots.push(Slot { buffer: buffer.clone(), used: span, writes, temporary: None });
        }
        let slot = &mut self.slots[index];
        let address = slot.used.address.min(span.address);
        slot.used = Span { address, bytes: slot.used.end().max(span.end()) - address };
        slot.writes |= writes;
        index
    }
}

impl Recorder {
    pub(crate) fn new(device: Device) -> Recorder {
        Recorder { device, script: Mutex::new(Some(Script::default())) }
    }

    /// Products and vector operations, but not those that give a number.
    pub fn blas(&self) -> Blas<'_> {
        Blas(self)
    }

    /// Records a kernel's launch.
    pub fn launch(&self, launch: &Launch) -> Result<()> {
        launch.run(self)
    }

    /// Records a [copy](crate::Context::copy) within the device.
    pub fn copy(&self, from: &Buffer, to: &Buffer) -> Result<()> {
        self.take(&[from.read(), to.write()], Op::copy(from, to)?)
    }

    /// Records a fill with zeros.
    pub fn zero(&self, buffer: &Buffer) -> Result<()> {
        self.take(&[buffer.write()], Op::Zero(buffer.span()))
    }

    /// A buffer for the recorded calls alone. Each run has its own, which starts with whatever its memory held.
    pub fn temporary(&self, dtype: DType, shape: &[u64]) -> Result<Buffer> {
        let buffer = self.device.anonymous(dtype, shape, Init::Anything)?;
        self.edit(|script| {
            let slot = script.note(&buffer, true);
            script.slots[slot].temporary = Some(script.temporary_bytes);
            script.temporary_bytes += block_size(buffer.size_bytes());
        })?;
        Ok(buffer)
    }

    pub(crate) fn finish(&self) -> Result<Recording> {
        let script = self.script.lock().take().ok_or_else(ended)?;
        script.slots.iter().filter(|slot| slot.temporary.is_some()).for_each(|slot| slot.buffer.close());
        Ok(Recording { id: fresh_id(), device: self.device.clone(), script: Arc::new(script) })
    }

    fn edit(&self, change: impl FnOnce(&mut Script)) -> Result<()> {
        self.script.lock().as_mut().map(change).ok_or_else(ended)
    }
}

fn ended() -> crate::Error {
    err!(InvalidState, "this recorder is closed: its recording has been made")
}

impl Target for Recorder {
    fn take(&self, uses: &[Use<'_>], op: Op<'_>) -> Result<()> {
        let heap = self.device.heap();
        let buffers = || uses.iter().filter_map(|usage| Some((usage.buffer?, usage.writes)));
        for (buffer, _) in buffers() {
            buffer.check_open()?;
            ensure!(
                Arc::ptr_eq(buffer.heap(), heap),
                InvalidArgument,
                "{buffer} is on another device or runtime than this recording, which is for device {}",
                heap.index
            );
        }
        let workspace = heap.with_retry(|| {
            let _pass = heap.shared.gate.enter(heap.index, Touch::Driver)?;
            heap.open()?;
            // A device keeps its first handle, which a run could not make room for halfway.
            if op.takes_a_handle() && heap.driver().backend() == Backend::Cuda {
                let (stream, driver) = (heap.service_stream()?, heap.driver());
                driver.return_handle(
                    stream.raw(),
                    Library::Cublas,
                    driver.lend_handle(stream.raw(), Library::Cublas)?,
                );
            }
            op.prepare(heap)
        })?;
        self.edit(|script| {
            let slots = buffers().map(|(buffer, writes)| script.note(buffer, writes)).collect();
            script.steps.push(Step { op: op.into_owned(), slots });
            script.workspace_bytes = script.workspace_bytes.max(workspace.next_multiple_of(256));
        })
    }

    fn context(&self, call: &str) -> Result<&dyn Submit> {
        Err(err!(
            InvalidArgument,
            "{call} gives the host a number, so it cannot be recorded; call it after the run"
        ))
    }
}

/// A slot's buffer for one run, and how far its addresses lie from the recorded ones.
#[derive(Clone, Copy)]
struct SlotBuffer<'a> {
    buffer: Option<&'a Buffer>,
    shift: u64,
}

/// A slot that is staged: where its bytes lie in this run, and their offset among the staged ones.
#[derive(Clone, Copy)]
struct Staged {
    index: usize,
    given: Span,
    offset: u64,
}

impl Recording {
    pub(crate) fn run(&self, submit: &dyn Submit, bindings: &[(&Buffer, &Buffer)]) -> Result<()> {
        let bound = self.bind(bindings)?;
        // An attempt moves its slots into scratch, and a failed one may be made again.
        submit.run(&mut |work| self.run_bound(work, &mut bound.clone()))
    }

    fn bind<'a>(&'a self, bindings: &[(&Buffer, &'a Buffer)]) -> Result<Vec<SlotBuffer<'a>>> {
        let Script { slots, slot_of, .. } = &*self.script;
        let own = |slot: &'a Slot| SlotBuffer {
            buffer: slot.temporary.is_none().then_some(&slot.buffer),
            shift: 0,
        };
        let (mut bound, mut replaced) =
            (slots.iter().map(own).collect::<Vec<_>>(), SmallVec::<[usize; 8]>::new());
        for &(recorded, given) in bindings {
            let unused = || err!(InvalidArgument, "the recording does not use {recorded}");
            let (&index, span) = (slot_of.get(&recorded.identity()).ok_or_else(unused)?, recorded.span());
            ensure!(
                span.address <= slots[index].used.address && slots[index].used.end() <= span.end(),
                InvalidArgument,
                "the recording uses more of its buffer than the view {recorded}; bind all that it uses"
            );
            ensure!(!replaced.contains(&index), InvalidArgument, "{recorded} is bound twice");
            ensure!(
                (given.dtype(), given.shape()) == (recorded.dtype(), recorded.shape()),
                InvalidArgument,
                "{given} cannot take the place of {recorded}: it needs the same type and shape"
            );
            bound[index] =
                SlotBuffer { buffer: Some(given), shift: given.span().address.wrapping_sub(span.address) };
            replaced.push(index);
        }
        // Each call was checked with these apart.
        let used = |at: usize| Span {
            address: slots[at].used.address.wrapping_add(bound[at].shift),
            ..slots[at].used
        };
        for (&one, other) in replaced.iter().flat_map(|one| (0..slots.len()).map(move |other| (one, other))) {
            if let (Some(a), Some(b)) = (bound[one].buffer, bound[other].buffer) {
                let clashes =
                    one != other && (slots[one].writes || slots[other].writes) && a.shares_memory_with(b);
                ensure!(
                    !(clashes && used(one).overlaps(used(other))),
                    InvalidArgument,
                    "{a} overlaps {b}, and the recording writes one of them; give it a buffer of its own"
                );
            }
        }
        Ok(bound)
    }

    /// Where an address of a step's lies in this run.
    fn moved(&self, step: &Step, bound: &[SlotBuffer<'_>], address: u64) -> u64 {
        let used = |at: usize| self.script.slots[at].used;
        let holds = |&&at: &&usize| (used(at).address..used(at).end()).contains(&address);
        address.wrapping_add(step.slots.iter().find(holds).map_or(0, |&at| bound[at].shift))
    }

    /// A product's algorithm, and so its workspace, depends on how its buffers are aligned.
    fn workspace_bytes(&self, bound: &[SlotBuffer<'_>]) -> Result<u64> {
        let (mut most, heap) = (self.script.workspace_bytes, self.device.heap());
        if bound.iter().any(|it| !it.shift.is_multiple_of(256)) {
            for step in &self.script.steps {
                if let Op::Gemm(gemm) = step.op {
                    let moved = Op::Gemm(gemm.moved(&|address| self.moved(step, bound, address)));
                    most = most.max(moved.prepare(heap)?.next_multiple_of(256));
                }
            }
        }
        Ok(most)
    }

    /// The slots to stage, and the scratch that they take.
    fn to_stage(&self, work: &Work<'_>, bound: &[SlotBuffer<'_>]) -> (SmallVec<[Staged; 4]>, u64) {
        let (mut staged, mut bytes, mut digest) = (SmallVec::new(), 0, self.id);
        for (index, (slot, bound)) in self.script.slots.iter().zip(bound).enumerate() {
            if bound.buffer.is_some() && bound.shift != 0 {
                let given = Span { address: slot.used.address.wrapping_add(bound.shift), ..slot.used };
                // It keeps its alignment, on which a product's algorithm depends.
                let misalignment = given.address % 256;
                staged.push(Staged { index, given, offset: bytes + misalignment });
                bytes += block_size(misalignment + given.bytes);
                digest = digest.rotate_left(21) ^ given.address;
            }
        }
        let pays = bytes <= MOST_STAGED && 2 * staged.len() <= self.script.steps.len();
        if pays && work.stream().streak(digest) < STEADY_RUNS { (staged, bytes) } else { Default::default() }
    }

    fn run_bound(&self, work: &mut Work<'_>, bound: &mut [SlotBuffer<'_>]) -> Result<()> {
        let (heap, &Script { ref steps, ref slots, temporary_bytes, .. }) = (work.heap(), &*self.script);
        ensure!(
            Arc::ptr_eq(heap, self.device.heap()),
            InvalidArgument,
            "this context is on another device or runtime than the recording, which is for device {}",
            self.device.index()
        );
        let workspace_bytes = self.workspace_bytes(bound)?;
        let block = (temporary_bytes > IN_SCRATCH)
            .then(|| self.device.create(Kind::Anonymous, DType::U8, &[temporary_bytes]));
        let block = block.transpose()?;
        let (staged, staged_bytes) = self.to_stage(work, bound);
        let in_scratch = if block.is_some() { 0 } else { temporary_bytes };
        let scratch = work.scratch(workspace_bytes + in_scratch + staged_bytes)?;
        let workspace = Span { bytes: workspace_bytes, ..scratch };
        let temporaries = block.as_ref().map_or(workspace.end(), |block| block.span().address);
        let stage = workspace.end() + in_scratch;
        for &Staged { index, given, offset } in &staged {
            bound[index].shift = (stage + offset).wrapping_sub(slots[index].used.address);
            work.note_use(given);
        }

        let mut uses: Vec<Use> = block.iter().map(Buffer::write).collect();
        let mut key: SmallVec<[u64; 24]> = SmallVec::from_slice(&[0, self.id, scratch.address, temporaries]);
        for (index, (slot, SlotBuffer { buffer, shift })) in slots.iter().zip(bound.iter_mut()).enumerate() {
            match buffer {
                Some(buffer) => {
                    uses.push(if slot.writes { buffer.write() } else { buffer.read() });
                    key.extend(
                        [index as u64, *shift]
                            .into_iter()
                            .filter(|_| *shift != 0 || slot.temporary.is_some()),
                    );
                }
                None => *shift = (temporaries + slot.temporary.unwrap_or(0)).wrapping_sub(slot.used.address),
            }
            if staged.iter().all(|it| it.index != index) {
                work.note_use(Span { address: slot.used.address.wrapping_add(*shift), ..slot.used });
            }
        }
        let (own, has_begun) = (work.stream().raw(), Cell::new(false));
        let enqueue = |part: &[Step], stream: RawStream| {
            part.iter().try_for_each(|step| {
                step.op.enqueue(heap, stream, workspace, &|address| self.moved(step, bound, address))?;
                has_begun.set(has_begun.get() || stream.handle == own.handle);
                Ok(())
            })
        };
        // A large product takes a shared handle, which no graph can have, and is too long for its launch to matter.
        let is_small = |step: &Step| !matches!(step.op, Op::Gemm(gemm) if gemm.is_large());
        let outcome = work.submit(&uses, |stream| {
            let copy = |from, to, bytes| {
                Op::Copy(Transfer { from, to, bytes }).enqueue(heap, stream, workspace, &|at| at)
            };
            // Outputs too, since the calls may write only part of one.
            staged.iter().try_for_each(|&Staged { given, offset, .. }| {
                copy(given.address, stage + offset, given.bytes)
            })?;
            steps.chunk_by(|a, b| is_small(a) && is_small(b)).try_for_each(|part| {
                key[0] += 1;
                match part {
                    [_] => enqueue(part, stream),
                    _ => work.stream().replay(&key, &|stream| enqueue(part, stream)),
                }
                .map(|()| has_begun.set(true))
            })?;
            let mut written = staged.iter().filter(|it| slots[it.index].writes);
            written.try_for_each(|&Staged { given, offset, .. }| {
                copy(stage + offset, given.address, given.bytes)
            })
        });
        outcome.map_err(|error| if has_begun.get() { error.midway() } else { error })
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recorder(for device {})", self.device.index())
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording({} calls on device {})", self.script.steps.len(), self.device.index())
    }
}
