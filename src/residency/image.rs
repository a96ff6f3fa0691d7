//! A copy of some ranges of device memory, in host memory or in a spill file.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;

use super::spill::SpillFile;
use crate::backend::{GRANULE, HostFingerprint, Span, Transfer};
use crate::error::{Result, ensure, err};
use crate::memory::{CachedPinned, Copier, Destination, Gather, LONG_PIECE, PinnedMemory, Placement};
use crate::parallel;
use crate::store::io::Aligned;

/// How much of a spill file one thread moves in one go. It is small so that the disk stays busy to the end.
const JOB_BYTES: u64 = 2 * LONG_PIECE;

/// How many pieces a wake maps ahead of its copies. Other threads' launches wait while the driver maps, so mapping many
/// in a row would stall a request for all of them.
const MAPPED_AHEAD: usize = 1;

/// The ranges that an image holds, in order of device and address. Each device's lie back to back.
#[derive(Clone, Default)]
pub(super) struct Runs {
    /// Each with its device, and its offset in the image.
    all: Vec<(usize, Span, u64)>,
    pub bytes: u64,
}

/// What one thread moves in one go: ranges of one device that lie back to back in the image, from `start` on.
struct FileJob {
    device: usize,
    start: u64,
    spans: Vec<Span>,
}

pub(super) enum Storage {
    Pinned(PinnedMemory),
    Cached(CachedPinned),
    Ordinary(Vec<u8>),
    File(SpillFile),
}

/// The copy. It does not change once it has been filled.
pub(crate) struct Image {
    runs: Runs,
    body: Storage,
    /// The fingerprints that have been asked for, by address and length.
    prints: Mutex<HashMap<(u64, u64), u128>>,
}

type OnPiece<'a> = &'a mut dyn FnMut(usize, Span) -> Result<()>;

impl Runs {
    pub fn of(placements: &[Placement]) -> Runs {
        let mut runs = Runs::default();
        for placement in placements.iter().filter(|placement| !placement.runs.is_empty()) {
            // So that no block of a spill file has two devices' bytes.
            runs.bytes = runs.bytes.next_multiple_of(LONG_PIECE);
            for &span in &placement.runs {
                runs.all.push((placement.device, span, runs.bytes));
                runs.bytes += span.bytes;
            }
        }
        runs
    }

    /// The first device that has any.
    pub fn device(&self) -> Option<usize> {
        self.all.first().map(|run| run.0)
    }

    /// The parts of `range` that are held, each with its offset.
    fn within(&self, device: usize, range: Span) -> impl Iterator<Item = (Span, u64)> {
        let first =
            self.all.partition_point(|(other, span, _)| (*other, span.end()) <= (device, range.address));
        let inside = self.all[first..]
            .iter()
            .take_while(move |(other, span, _)| *other == device && span.address < range.end());
        inside.map(move |&(_, span, offset)| {
            let (address, end) = (span.address.max(range.address), span.end().min(range.end()));
            (Span { address, bytes: end - address }, offset + (address - span.address))
        })
    }

    /// The whole image in jobs. No range crosses a granule, so each is either mapped or not.
    fn jobs(&self) -> Vec<FileJob> {
        let mut jobs: Vec<FileJob> = Vec::new();
        for &(device, run, start) in &self.all {
            let mut done = 0;
            while done < run.bytes {
                let (address, offset) = (run.address + done, start + done);
                if jobs.last().is_none_or(|job| job.device != device || offset - job.start == JOB_BYTES) {
                    jobs.push(FileJob { device, start: offset, spans: Vec::new() });
                }
                let FileJob { start: began, spans, .. } = jobs.last_mut().expect("one is open");
                let bytes =
                    (run.bytes - done).min(GRANULE - address % GRANULE).min(*began + JOB_BYTES - offset);
                spans.push(Span { address, bytes });
                done += bytes;
            }
        }
        jobs
    }
}

/// Every device's first piece, then every device's second, so that their copies run at once.
fn interleaved(placements: &[Placement]) -> impl Iterator<Item = (usize, Span)> {
    let most = placements.iter().map(|placement| placement.pieces.len()).max().unwrap_or(0);
    (0..most).flat_map(move |rank| {
        placements.iter().filter_map(move |it| Some((it.device, *it.pieces.get(rank)?)))
    })
}

impl Image {
    /// One that is still to be filled.
    pub(super) fn new(runs: Runs, body: Storage) -> Image {
        Image { runs, body, prints: Mutex::default() }
    }

    /// A copy in ordinary memory of a few ranges of one device, which are in address order.
    pub fn of_small(copier: &Copier, from: Gather<'_>) -> Result<Image> {
        let runs =
            Runs::of(&[Placement { device: from.device, runs: from.spans.to_vec(), pieces: Vec::new() }]);
        let mut bytes = Vec::with_capacity(from.bytes as usize);
        copier.finishing(|| {
            copier.drain(from, &mut |piece| {
                bytes.extend_from_slice(piece);
                Ok(())
            })
        })?;
        Ok(Image::new(runs, Storage::Ordinary(bytes)))
    }

    pub fn bytes(&self) -> u64 {
        self.runs.bytes
    }

    pub(super) fn is_on_disk(&self) -> bool {
        self.file().is_some()
    }

    pub(super) fn is_pinned(&self) -> bool {
        matches!(self.body, Storage::Pinned(_))
    }

    /// False if its file has gone or been touched.
    pub(super) fn is_intact(&self) -> bool {
        self.file().is_none_or(SpillFile::is_as_written)
    }

    pub(super) fn into_pinned(self) -> Option<PinnedMemory> {
        if let Storage::Pinned(memory) = self.body { Some(memory) } else { None }
    }

    fn file(&self) -> Option<&SpillFile> {
        if let Storage::File(file) = &self.body { Some(file) } else { None }
    }

    /// Empty if it is on disk.
    fn in_memory(&self) -> &[u8] {
        match &self.body {
            Storage::Pinned(memory) => memory.bytes(),
            Storage::Cached(memory) => memory.bytes(),
            Storage::Ordinary(bytes) => bytes,
            Storage::File(_) => &[],
        }
    }

    fn pinned_address(&self) -> Option<u64> {
        match &self.body {
            Storage::Pinned(memory) => Some(memory.span().address),
            Storage::Cached(memory) => Some(memory.span().address),
            Storage::Ordinary(_) | Storage::File(_) => None,
        }
    }

    /// Fills it. `copied` hears of each piece once its bytes are safe, while later ones are on their way.
    pub(super) fn copy_out(
        &self,
        copier: &Copier,
        placements: &[Placement],
        copied: OnPiece<'_>,
    ) -> Result<()> {
        copier.finishing(|| match self.pinned_address() {
            Some(base) => {
                let start = |(device, piece)| {
                    let stream = copier.stream(device)?;
                    for (Span { address, bytes }, offset) in self.runs.within(device, piece) {
                        stream
                            .driver()
                            .copy(stream.raw(), Transfer { from: address, to: base + offset, bytes })?;
                    }
                    Ok((device, piece, stream.event()?))
                };
                let started: Vec<_> = interleaved(placements).map(start).collect::<Result<_>>()?;
                started.into_iter().try_for_each(|(device, piece, end)| {
                    end.synchronize().and_then(|()| copied(device, piece))
                })
            }
            None => {
                if let Some(file) = self.file() {
                    let writer = file.writer()?;
                    parallel::map(
                        &self.runs.jobs(),
                        |scratch: &mut Aligned, FileJob { device, start, spans }| {
                            let (bytes, mut offset) = (spans.iter().map(|span| span.bytes).sum(), *start);
                            copier.drain(Gather { device: *device, spans, bytes }, &mut |block| {
                                offset += block.len() as u64;
                                writer.write(offset - block.len() as u64, block, scratch)
                            })
                        },
                    )?;
                    writer.finish()?;
                }
                interleaved(placements).try_for_each(|(device, piece)| copied(device, piece))
            }
        })
    }

    /// Has `map` back each of the pieces, and fills it while the next is being mapped.
    pub(super) fn copy_in(&self, copier: &Copier, placements: &[Placement], map: OnPiece<'_>) -> Result<()> {
        copier.finishing(|| match self.pinned_address() {
            Some(base) => {
                let mut in_flight = VecDeque::new();
                for (device, piece) in interleaved(placements) {
                    let stream = copier.stream(device)?;
                    map(device, piece)?;
                    for (Span { address, bytes }, offset) in self.runs.within(device, piece) {
                        stream
                            .driver()
                            .copy(stream.raw(), Transfer { from: base + offset, to: address, bytes })?;
                    }
                    in_flight.push_back(stream.event()?);
                    if in_flight.len() > MAPPED_AHEAD * placements.len()
                        && let Some(oldest) = in_flight.pop_front()
                    {
                        oldest.synchronize()?;
                    }
                }
                Ok(())
            }
            None => {
                let Some(file) = self.file() else { return Ok(()) };
                let reader = file.reader()?;
                interleaved(placements).try_for_each(|(device, piece)| map(device, piece))?;
                // The buffers that were closed meanwhile have no pieces.
                let target = |device: usize, span: Span| {
                    let mut pieces = placements.iter().filter(|it| it.device == device).map(|it| &it.pieces);
                    let piece = pieces
                        .next()
                        .and_then(|all| all.get(all.partition_point(|it| it.end() <= span.address)));
                    Destination { device, span, skipped: !piece.is_some_and(|piece| piece.overlaps(span)) }
                };
                let job = |_: &mut (), FileJob { device, start, spans }: &FileJob| {
                    let targets: Vec<Destination> = spans.iter().map(|&span| target(*device, span)).collect();
                    let mut offset = *start;
                    copier.fill(&targets, &mut |into| {
                        let count = reader.read(offset, into)?;
                        offset += count as u64;
                        Ok(count)
                    })
                };
                parallel::map(&self.runs.jobs(), job).map(drop)
            }
        })
    }

    /// The same bytes in `file`.
    pub(super) fn spilled(&self, file: SpillFile) -> Result<Image> {
        ensure!(!self.is_on_disk(), Internal, "the copy is on disk already");
        let bytes = self.in_memory();
        let writer = file.writer()?;
        parallel::map_in_background(
            &self.runs.jobs(),
            |scratch: &mut Aligned, FileJob { start, spans, .. }| {
                let job = &bytes[*start as usize..][..spans.iter().map(|span| span.bytes as usize).sum()];
                let mut blocks = (*start..).step_by(LONG_PIECE as usize).zip(job.chunks(LONG_PIECE as usize));
                blocks.try_for_each(|(offset, block)| writer.write(offset, block, scratch))
            },
        )?;
        writer.finish()?;
        Ok(Image {
            runs: self.runs.clone(),
            body: Storage::File(file),
            prints: Mutex::new(self.prints.lock().clone()),
        })
    }

    /// Hands `sink` what each of the spans held, piece by piece, with that span's index.
    pub fn read(
        &self,
        device: usize,
        spans: &[Span],
        sink: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let reader = self.file().map(SpillFile::reader).transpose()?;
        let (mut block, mut block_at) = (Aligned::default(), None);
        for (index, &span) in spans.iter().enumerate().filter(|(_, span)| span.bytes > 0) {
            let held = self.runs.within(device, span).next().filter(|(held, _)| *held == span);
            let (_, mut offset) =
                held.ok_or_else(|| err!(Internal, "{span:x?} of device {device} has no copy"))?;
            let end = offset + span.bytes;
            while offset < end {
                let (piece, start): (&[u8], u64) = match &reader {
                    Some(reader) => {
                        let start = offset - offset % LONG_PIECE;
                        if block_at != Some(start) {
                            reader.read(start, block.at_least(LONG_PIECE as usize))?;
                            block_at = Some(start);
                        }
                        (&block[..LONG_PIECE as usize], start)
                    }
                    None => {
                        (&self.in_memory()[offset as usize..end.min(offset + LONG_PIECE) as usize], offset)
                    }
                };
                let until = end.min(start + piece.len() as u64);
                sink(index, &piece[(offset - start) as usize..(until - start) as usize])?;
                offset = until;
            }
        }
        Ok(())
    }

    /// What a device would answer for each of the spans.
    pub fn fingerprints(&self, device: usize, spans: &[Span]) -> Result<Vec<u128>> {
        let key = |span: &Span| (span.address, span.bytes);
        let prints = self.prints.lock();
        if let Some(known) = spans.iter().map(|span| prints.get(&key(span)).copied()).collect() {
            return Ok(known);
        }
        drop(prints);
        let mut sums: Vec<HostFingerprint> = spans.iter().map(|_| HostFingerprint::default()).collect();
        self.read(device, spans, &mut |index, piece| {
            sums[index].add(piece);
            Ok(())
        })?;
        let prints: Vec<u128> = sums.iter().map(HostFingerprint::finish).collect();
        self.prints.lock().extend(spans.iter().map(key).zip(prints.iter().copied()));
        Ok(prints)
    }
}
