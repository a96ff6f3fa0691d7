//! One frame of a compressed shard. `docs/checkpoint-format.md` gives its layout.
//!
//! A float's exponent shrinks and its mantissa does not, so the elements' bytes are split into planes, and each plane
//! is compressed or left as it is.

use crc_fast::crc32_iscsi;
use zstd_safe::{CCtx, CParameter, DCtx};

use super::io::CACHED_PIECE;

/// The most data in one frame.
pub(super) const MAX_DATA: usize = CACHED_PIECE;
/// The checksum, the frame's length, the data's length, and the number of planes.
pub(super) const HEAD: usize = 16;
/// The most that a frame adds to its data: its head, and the length of each of eight planes.
pub(super) const MAX_OVERHEAD: usize = HEAD + 4 * 8;

fn number(bytes: &[u8], index: usize) -> usize {
    u32::from_le_bytes(bytes[4 * index..][..4].try_into().expect("it is four bytes")) as usize
}

fn set_number(bytes: &mut [u8], index: usize, value: usize) {
    bytes[4 * index..][..4].copy_from_slice(&(value as u32).to_le_bytes());
}

pub(super) struct Encoder {
    zstd: CCtx<'static>,
    planes: Vec<u8>,
    frame: Vec<u8>,
}

impl Encoder {
    pub fn new() -> Encoder {
        // Weights have no repeats worth finding. With the search for them at its least, BF16 shrinks to 0.67 rather
        // than 0.69, and twice as fast.
        let mut zstd = CCtx::create();
        for parameter in [CParameter::CompressionLevel(1), CParameter::HashLog(6), CParameter::MinMatch(7)] {
            zstd.set_parameter(parameter).expect("it is within zstd's bounds");
        }
        Encoder { zstd, planes: Vec::new(), frame: Vec::new() }
    }

    /// `data` is up to [`MAX_DATA`] bytes, and at least one whole element of `width` bytes.
    pub fn encode(&mut self, data: &[u8], width: usize) -> &[u8] {
        let Encoder { zstd, planes, frame } = self;
        planes.resize(data.len(), 0);
        frame.resize(MAX_OVERHEAD + data.len(), 0);
        match width {
            1 => planes.copy_from_slice(data),
            2 => split::<2>(data, planes),
            4 => split::<4>(data, planes),
            _ => split::<8>(data, planes),
        }
        let mut end = HEAD + 4 * width;
        for (index, plane) in planes.chunks(data.len() / width).enumerate() {
            let room = &mut frame[end..][..plane.len()];
            let bytes = zstd.compress2(&mut room[..plane.len() - 1], plane).unwrap_or_else(|_did_not_fit| {
                room.copy_from_slice(plane);
                plane.len()
            });
            set_number(frame, HEAD / 4 + index, bytes);
            end += bytes;
        }
        [end, data.len(), width]
            .into_iter()
            .zip(1..)
            .for_each(|(value, index)| set_number(frame, index, value));
        let checksum = crc32_iscsi(&frame[4..end]);
        set_number(frame, 0, checksum as usize);
        &frame[..end]
    }
}

/// What a frame's head claims, within the format's bounds.
#[derive(Clone, Copy)]
pub(super) struct FrameHead {
    pub frame_bytes: usize,
    pub data_bytes: usize,
    width: usize,
}

impl FrameHead {
    pub fn parse(head: &[u8; HEAD]) -> Result<FrameHead, String> {
        let [frame_bytes, data_bytes, width] = [1, 2, 3].map(|index| number(head, index));
        let is_possible = [1, 2, 4, 8].contains(&width)
            && (1..=MAX_DATA).contains(&data_bytes)
            && data_bytes.is_multiple_of(width)
            && (HEAD + 4 * width..=HEAD + 4 * width + data_bytes).contains(&frame_bytes);
        is_possible.then_some(FrameHead { frame_bytes, data_bytes, width }).ok_or_else(|| {
            format!("a frame cannot hold {data_bytes} bytes as {width} planes in {frame_bytes}")
        })
    }
}

pub(super) struct Decoder {
    zstd: DCtx<'static>,
    planes: Vec<u8>,
}

impl Decoder {
    pub fn new() -> Decoder {
        Decoder { zstd: DCtx::create(), planes: Vec::new() }
    }

    /// `frame` and `into` have the lengths that `head` gives. Nothing is expanded until the checksum has matched, and
    /// nothing beyond `into`'s length, whatever the frame holds.
    pub fn decode(&mut self, head: FrameHead, frame: &[u8], into: &mut [u8]) -> Result<(), String> {
        if crc32_iscsi(&frame[4..]) as usize != number(frame, 0) {
            return Err("the checksum of a frame does not match".into());
        }
        let (lengths, mut rest) = frame[HEAD..].split_at(4 * head.width);
        if (0..head.width).map(|index| number(lengths, index)).sum::<usize>() != rest.len() {
            return Err("the planes of a frame do not add up to it".into());
        }
        self.planes.resize(head.data_bytes, 0);
        for (index, plane) in self.planes.chunks_mut(head.data_bytes / head.width).enumerate() {
            let stored = rest.split_off(..number(lengths, index)).expect("they add up");
            if stored.len() == plane.len() {
                plane.copy_from_slice(stored);
            } else if self.zstd.decompress(plane, stored) != Ok(plane.len()) {
                return Err(format!("a plane does not expand to its {} bytes", plane.len()));
            }
        }
        match head.width {
            1 => into.copy_from_slice(&self.planes),
            2 => join::<2>(&self.planes, into),
            4 => join::<4>(&self.planes, into),
            _ => join::<8>(&self.planes, into),
        }
        Ok(())
    }
}

// With the width a constant and every length known to be equal, these two loops are vectorised.

fn split<const WIDTH: usize>(data: &[u8], planes: &mut [u8]) {
    let elements = data.as_chunks::<WIDTH>().0;
    for (index, plane) in planes.chunks_exact_mut(elements.len()).enumerate() {
        for (byte, element) in plane.iter_mut().zip(elements) {
            let mut wide = [0; 8];
            wide[..WIDTH].copy_from_slice(element);
            *byte = (u64::from_le_bytes(wide) >> (8 * index)) as u8;
        }
    }
}

fn join<const WIDTH: usize>(planes: &[u8], data: &mut [u8]) {
    let elements = data.as_chunks_mut::<WIDTH>().0;
    let count = elements.len();
    let planes: [&[u8]; WIDTH] = std::array::from_fn(|index| &planes[index * count..][..count]);
    for (at, element) in elements.iter_mut().enumerate() {
        *element = planes.map(|plane| plane[at]);
    }
}
