//! Reading a model's tensors as another of F32, F16 and BF16. Values round to the nearest, and ties to even.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::RangeReader;
use crate::dtype::DType;
use crate::error::{Error, Result, err};
use crate::store::io::CACHED_PIECE;

/// How many values are converted at a time, so that they stay in a core's cache.
const VALUES: usize = CACHED_PIECE / 4;

/// Two different types of [`Conversion::TYPES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Conversion {
    pub from: DType,
    pub to: DType,
}

impl Conversion {
    pub const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

    /// `None` if tensors of the type `from` are loaded as they are.
    pub fn between(from: DType, to: DType) -> Option<Conversion> {
        (from != to && Self::TYPES.contains(&from)).then_some(Conversion { from, to })
    }
}

/// Converts a range of a file as it is read.
pub(crate) struct ConvertingReader<'a> {
    reader: RangeReader<'a>,
    conversion: Conversion,
    halves: Vec<u16>,
    floats: Vec<f32>,
}

impl<'a> ConvertingReader<'a> {
    pub fn new(reader: RangeReader<'a>, conversion: Conversion) -> Self {
        ConvertingReader { reader, conversion, halves: Vec::new(), floats: Vec::new() }
    }

    /// Fills `into`, which is whole, aligned values of the new type.
    pub fn read(&mut self, into: &mut [u8]) -> Result<()> {
        let Conversion { from, to } = self.conversion;
        for piece in into.chunks_mut(VALUES * to.size() as usize) {
            let count = piece.len() / to.size() as usize;
            if to == DType::F32 {
                self.read_floats(cast_slice_mut(piece))?;
            } else {
                let mut floats = std::mem::take(&mut self.floats);
                floats.resize(count, 0.0);
                self.read_floats(&mut floats)?;
                if let Some(at) = narrow(&floats, to, cast_slice_mut(piece)) {
                    return Err(self
                        .too_large(self.reader.left.start - (count - at) as u64 * from.size(), floats[at]));
                }
                self.floats = floats;
            }
        }
        Ok(())
    }

    fn read_floats(&mut self, into: &mut [f32]) -> Result<()> {
        if self.conversion.from == DType::F32 {
            return self.reader.read(cast_slice_mut(into));
        }
        self.halves.resize(into.len(), 0);
        self.reader.read(cast_slice_mut(&mut self.halves))?;
        match self.conversion.from {
            DType::F16 => cast_slice::<_, f16>(&self.halves).convert_to_f32_slice(into),
            _ => cast_slice::<_, bf16>(&self.halves).convert_to_f32_slice(into),
        }
        Ok(())
    }

    fn too_large(&self, offset: u64, value: f32) -> Error {
        if let Err(changed) = self.reader.file.check_unwritten() {
            return changed;
        }
        let holder =
            self.reader.file.tensors.iter().find(|(start, it)| (*start..start + it.bytes).contains(&offset));
        let name = holder.map_or("", |(_, tensor)| &tensor.name);
        err!(
            Checkpoint,
            "{name:?} in {} holds {value:e}, which would be infinite as {}; load that tensor as it is",
            self.reader.file.path.display(),
            self.conversion.to
        )
    }
}

/// Returns the place of the first finite value that became infinite.
fn narrow(floats: &[f32], to: DType, into: &mut [u16]) -> Option<usize> {
    let infinity = if to == DType::F16 {
        cast_slice_mut::<_, f16>(into).convert_from_f32_slice(floats);
        f16::INFINITY.to_bits()
    } else {
        cast_slice_mut::<_, bf16>(into).convert_from_f32_slice(floats);
        bf16::INFINITY.to_bits()
    };
    let is_infinite = |bits: u16| bits & 0x7fff == infinity;
    // With no early exit, this pass is vectorised.
    let has_any = into.iter().fold(false, |any, &bits| any | is_infinite(bits));
    has_any.then(|| into.iter().zip(floats).position(|(&bits, it)| is_infinite(bits) && it.is_finite()))?
}
