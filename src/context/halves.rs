//! Host floats that stand for a buffer's F16 or BF16 elements. They cross the bus as those.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{HostSink, HostSource};
use crate::dtype::DType;
use crate::error::Result;

/// As many floats as stay in a core's cache.
const STEP: usize = 16 << 10;

pub(crate) struct AsHalves<'a, T: ?Sized>(pub &'a T, pub DType);

impl HostSource for AsHalves<'_, dyn HostSource + '_> {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let mut floats = vec![0f32; STEP.min(into.len() / 2)];
        for (at, halves) in (offset..).step_by(2 * STEP).zip(into.chunks_mut(2 * STEP)) {
            let floats = &mut floats[..halves.len() / 2];
            self.0.read(2 * at, bytemuck::cast_slice_mut(floats))?;
            match self.1 {
                DType::F16 => bytemuck::cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(floats),
                _ => bytemuck::cast_slice_mut::<_, bf16>(halves).convert_from_f32_slice(floats),
            }
        }
        Ok(())
    }

    fn on_helper(&self, work: &dyn Fn() -> Result<()>) -> Result<()> {
        self.0.on_helper(work)
    }
}

impl HostSink for AsHalves<'_, dyn HostSink + '_> {
    fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        let mut floats = vec![0f32; STEP.min(from.len() / 2)];
        for (at, halves) in (offset..).step_by(2 * STEP).zip(from.chunks(2 * STEP)) {
            let floats = &mut floats[..halves.len() / 2];
            match self.1 {
                DType::F16 => bytemuck::cast_slice::<_, f16>(halves).convert_to_f32_slice(floats),
                _ => bytemuck::cast_slice::<_, bf16>(halves).convert_to_f32_slice(floats),
            }
            self.0.write(2 * at, bytemuck::cast_slice(floats))?;
        }
        Ok(())
    }

    fn on_helper(&self, work: &dyn Fn() -> Result<()>) -> Result<()> {
        self.0.on_helper(work)
    }
}
