//! Products and vector operations. Each runs on its stream's thread alone, so its result never varies.

use std::f64::consts::FRAC_2_PI;

use faer::linalg::matmul::matmul;
use faer::traits::RealField;
use faer::traits::math_utils::from_f64;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use half::{bf16, f16};

use crate::backend::{Activation, Gemm, MapFloats, Operand, Rearrange, VectorOp};
use crate::dtype::DType;

/// Floats in device memory, seen as `f64`.
#[derive(Clone, Copy)]
pub(super) struct Floats(DType, u64);

impl Floats {
    /// # Safety
    ///
    /// Every element that is used must be mapped and aligned, and no other stream may be writing it.
    pub unsafe fn at(dtype: DType, address: u64) -> Self {
        Self(dtype, address)
    }

    pub fn get(self, index: usize) -> f64 {
        // SAFETY: whoever made this vouches for the element.
        unsafe {
            match self.0 {
                DType::F64 => *(self.1 as *const f64).add(index),
                DType::F32 => (*(self.1 as *const f32).add(index)).into(),
                DType::F16 => (*(self.1 as *const f16).add(index)).into(),
                _ => (*(self.1 as *const bf16).add(index)).into(),
            }
        }
    }

    pub fn set(self, index: usize, value: f64) {
        // SAFETY: whoever made this vouches for the element.
        unsafe {
            match self.0 {
                DType::F64 => *(self.1 as *mut f64).add(index) = value,
                DType::F32 => *(self.1 as *mut f32).add(index) = value as f32,
                DType::F16 => *(self.1 as *mut f16).add(index) = f16::from_f32(value as f32),
                _ => *(self.1 as *mut bf16).add(index) = bf16::from_f32(value as f32),
            }
        }
    }
}

/// The steps from one row, and one column, to the next of the operand as the product takes it.
fn steps(operand: Operand) -> (usize, usize) {
    if operand.transposed { (1, operand.stride as usize) } else { (operand.stride as usize, 1) }
}

/// # Safety
///
/// The operands are mapped, and their other uses are ordered around this call. So for all in this file.
pub(super) unsafe fn gemm(gemm: &Gemm) {
    for index in 0..gemm.batch {
        let nth = |operand: Operand, dtype: DType| Operand {
            address: operand.address + index * operand.batch_stride * dtype.size(),
            ..operand
        };
        let one = Gemm {
            a: nth(gemm.a, gemm.input),
            b: nth(gemm.b, gemm.input),
            c: nth(gemm.c, gemm.output),
            batch: 1,
            ..*gemm
        };
        // SAFETY: as for this function.
        unsafe {
            match gemm.input {
                DType::F64 => multiply::<f64>(&one),
                DType::F32 => multiply::<f32>(&one),
                _ => multiply_halves(&one),
            }
        }
    }
}

unsafe fn multiply<T: RealField + Copy>(gemm: &Gemm) {
    let (m, n, k, stride) = (gemm.m as usize, gemm.n as usize, gemm.k as usize, gemm.c.stride as usize);
    // SAFETY: the caller vouches for the operands, and the result overlaps neither input.
    unsafe {
        if gemm.beta != 0.0 && gemm.beta != 1.0 {
            for row in 0..gemm.m {
                let start = gemm.c.address + row * gemm.c.stride * gemm.output.size();
                vector(VectorOp::Scale { alpha: gemm.beta }, gemm.output, start, n);
            }
        }
        let view = |operand: Operand, rows, columns| {
            let (down, across) = steps(operand);
            MatRef::from_raw_parts(operand.address as *const T, rows, columns, down as isize, across as isize)
        };
        let c = MatMut::from_raw_parts_mut(gemm.c.address as *mut T, m, n, stride as isize, 1);
        let accumulate = if gemm.beta == 0.0 { Accum::Replace } else { Accum::Add };
        matmul(c, accumulate, view(gemm.a, m, k), view(gemm.b, k, n), from_f64(gemm.alpha), Par::Seq);
        if let Some(job) = gemm.epilogue() {
            map_floats(&job);
        }
    }
}

unsafe fn multiply_halves(gemm: &Gemm) {
    let (m, n, k) = (gemm.m as usize, gemm.n as usize, gemm.k as usize);
    let widen = |operand: Operand, rows, columns| {
        // SAFETY: the caller vouches for the operand.
        let (values, (down, across)) = (unsafe { Floats::at(gemm.input, operand.address) }, steps(operand));
        Mat::from_fn(rows, columns, |row, column| values.get(row * down + column * across) as f32)
    };
    let (a, b, mut product) = (widen(gemm.a, m, k), widen(gemm.b, k, n), Mat::<f32>::zeros(m, n));
    matmul(product.as_mut(), Accum::Replace, a.as_ref(), b.as_ref(), gemm.alpha as f32, Par::Seq);
    // SAFETY: the caller vouches for the result and the bias.
    let [c, bias] = [gemm.c.address, gemm.bias].map(|address| unsafe { Floats::at(gemm.output, address) });
    for row in 0..m {
        for column in 0..n {
            let at = row * gemm.c.stride as usize + column;
            let kept = if gemm.beta == 0.0 { 0.0 } else { gemm.beta * c.get(at) };
            c.set(at, finished(f64::from(product[(row, column)]) + kept, bias, column, gemm.activation));
        }
    }
}

pub(super) unsafe fn vector(op: VectorOp, dtype: DType, x: u64, elements: usize) {
    // SAFETY: the caller vouches for the vectors and the result.
    let at = |address| unsafe { Floats::at(dtype, address) };
    let (x, all) = (at(x), 0..elements);
    match op {
        VectorOp::Axpy { alpha, y } => all.for_each(|i| at(y).set(i, alpha * x.get(i) + at(y).get(i))),
        VectorOp::Scale { alpha } => all.for_each(|i| x.set(i, alpha * x.get(i))),
        VectorOp::Dot { y, result } => at(result).set(0, all.map(|i| x.get(i) * at(y).get(i)).sum()),
        VectorOp::Norm { result } => {
            // Dividing by a power of two near the largest value is exact, and keeps the squares in range.
            let largest = all.clone().map(|i| x.get(i).abs()).fold(f64::MIN_POSITIVE, f64::max).min(f64::MAX);
            let scale = f64::from_bits(largest.to_bits() & f64::INFINITY.to_bits());
            at(result).set(0, scale * all.map(|i| (x.get(i) / scale).powi(2)).sum::<f64>().sqrt());
        }
    }
}

/// `activation(x + bias[column])`, where a bias at 0 is none.
fn finished(x: f64, bias: Floats, column: usize, activation: Activation) -> f64 {
    let x = if bias.1 == 0 { x } else { x + bias.get(column) };
    match activation {
        Activation::Relu if x < 0.0 => 0.0,
        Activation::None | Activation::Relu => x,
        Activation::Gelu => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
    }
}

pub(super) unsafe fn map_floats(job: &MapFloats) {
    let [from, to] = job.types;
    // SAFETY: the caller vouches for all three.
    let (from, bias, to) =
        unsafe { (Floats::at(from, job.from), Floats::at(to, job.bias), Floats::at(to, job.to)) };
    for index in 0..job.elements as usize {
        to.set(index, finished(from.get(index), bias, index % job.columns.max(1) as usize, job.activation));
    }
}

pub(super) unsafe fn rearrange(job: &Rearrange) {
    let dtype = if job.wide { DType::F64 } else { DType::F32 };
    // SAFETY: the caller vouches for both matrices.
    let (from, to) = unsafe { (Floats::at(dtype, job.from), Floats::at(dtype, job.to)) };
    let (rows, columns) = (job.rows as usize, job.columns as usize);
    for row in 0..rows {
        for column in 0..columns {
            let kept = row == column || if row > column { job.keep_below } else { job.keep_above };
            let value = if kept { from.get(row * job.from_stride as usize + column) } else { 0.0 };
            if job.flag != 0 && !value.is_finite() {
                // SAFETY: the caller vouches for the flag.
                unsafe { *(job.flag as *mut u32) = 1 };
            }
            to.set(if job.transpose { column * rows + row } else { row * columns + column }, value);
        }
    }
}
