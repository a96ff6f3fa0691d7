//! Matrix products and vector operations.

use super::{
    FLOATS, Named, Op, Target, WIDE_FLOATS, check_apart, check_shape, common_type, float_from, matrix,
};
use crate::backend::{Activation, Gemm, Operand, VectorOp};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::memory::{Buffer, Use};

/// BLAS on a context. Matrices are row-major, and their shapes come from the buffers.
///
/// Calls enqueue and return, except those that give a number. An output may not overlap an input.
#[derive(Clone, Copy)]
pub struct Blas<'a>(pub(crate) &'a dyn Target);

/// The rarer choices of a product, which is `c = alpha·a·b + beta·c`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct GemmOptions {
    transpose_a: bool,
    transpose_b: bool,
    alpha: f64,
    beta: f64,
    tf32: bool,
    activation: Activation,
}

impl Default for GemmOptions {
    fn default() -> Self {
        Self {
            transpose_a: false,
            transpose_b: false,
            alpha: 1.0,
            beta: 0.0,
            tf32: false,
            activation: Activation::None,
        }
    }
}

impl GemmOptions {
    /// A plain `c = a·b`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the transpose of `a`.
    pub fn transpose_a(self, transpose_a: bool) -> Self {
        Self { transpose_a, ..self }
    }

    /// Takes the transpose of `b`.
    pub fn transpose_b(self, transpose_b: bool) -> Self {
        Self { transpose_b, ..self }
    }

    /// Scales the product. 1 by default.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Scales what `c` held. With 0, the default, `c` is not read.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Lets a GPU round F32 input to 10 bits of mantissa, for its tensor cores. Off by default.
    pub fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Applied to each element last, after any [bias](Blas::gemm_with_bias).
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

/// A matrix, or a batch of them, as a product takes it.
struct Factor {
    batch: Option<u64>,
    rows: u64,
    columns: u64,
    operand: Operand,
}

impl Factor {
    fn of((name, buffer): Named<'_>, transposed: bool) -> Result<Factor> {
        match *buffer.shape() {
            [rows, columns] => Ok(Factor::new(buffer, None, rows, columns, transposed)),
            [batch, rows, columns] => Ok(Factor::new(buffer, Some(batch), rows, columns, transposed)),
            _ => Err(err!(
                InvalidArgument,
                "gemm needs {name} to be a matrix or a batch of them, not {buffer}"
            )),
        }
    }

    fn new(buffer: &Buffer, batch: Option<u64>, rows: u64, columns: u64, transposed: bool) -> Factor {
        let batch_stride = if batch.is_some() { rows * columns } else { 0 };
        let operand = Operand { address: buffer.span().address, stride: columns, batch_stride, transposed };
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        Factor { batch, rows, columns, operand }
    }
}

impl Blas<'_> {
    /// `c = a·b`, in F32, F64, F16 or BF16. Half precision is accumulated in F32, and `c` may be F32 too.
    ///
    /// Buffers of three dimensions are batches, multiplied pair by pair. A plain matrix serves the whole batch.
    pub fn gemm(&self, a: &Buffer, b: &Buffer, c: &Buffer) -> Result<()> {
        self.gemm_with(a, b, c, &GemmOptions::new())
    }

    /// [`gemm`](Self::gemm) with transposes, scale factors, TF32 or an activation.
    pub fn gemm_with(&self, a: &Buffer, b: &Buffer, c: &Buffer, options: &GemmOptions) -> Result<()> {
        self.product([a, b, c], None, options)
    }

    /// [`gemm_with`](Self::gemm_with) that adds `bias`, a vector of the type of `c`, to each row of the result.
    pub fn gemm_with_bias(
        &self,
        a: &Buffer,
        b: &Buffer,
        bias: &Buffer,
        c: &Buffer,
        options: &GemmOptions,
    ) -> Result<()> {
        self.product([a, b, c], Some(bias), options)
    }

    pub(crate) fn product(
        &self,
        [a, b, c]: [&Buffer; 3],
        bias: Option<&Buffer>,
        options: &GemmOptions,
    ) -> Result<()> {
        let (left, right) =
            (Factor::of(("a", a), options.transpose_a)?, Factor::of(("b", b), options.transpose_b)?);
        ensure!(
            left.columns == right.rows,
            InvalidArgument,
            "gemm cannot multiply {a}{} by {b}{}: {} columns against {} rows",
            if options.transpose_a { " transposed" } else { "" },
            if options.transpose_b { " transposed" } else { "" },
            left.columns,
            right.rows
        );
        ensure!(
            left.batch.zip(right.batch).is_none_or(|(left, right)| left == right),
            InvalidArgument,
            "gemm needs batches of one length, but a is {a} and b is {b}"
        );
        let batch = left.batch.or(right.batch);
        let shape = [batch.unwrap_or(1), left.rows, right.columns];
        check_shape("gemm", ("c", c), &shape[usize::from(batch.is_none())..])?;
        self.multiply("gemm", [("a", a), ("b", b), ("c", c)], bias, left, right, options)
    }

    /// `y = a·x` for vectors `x` and `y`, in any type that [`gemm`](Self::gemm) takes.
    pub fn gemv(&self, a: &Buffer, x: &Buffer, y: &Buffer) -> Result<()> {
        self.gemv_with(a, x, y, &GemmOptions::new())
    }

    /// `y = alpha·a·x + beta·y`, where `a` may be transposed.
    pub fn gemv_with(&self, a: &Buffer, x: &Buffer, y: &Buffer, options: &GemmOptions) -> Result<()> {
        ensure!(!options.transpose_b, InvalidArgument, "gemv has no matrix b to transpose");
        let (rows, columns) = matrix("gemv", ("a", a))?;
        let left = Factor::new(a, None, rows, columns, options.transpose_a);
        check_shape("gemv", ("x", x), &[left.columns])?;
        check_shape("gemv", ("y", y), &[left.rows])?;
        let right = Factor::new(x, None, left.columns, 1, false);
        self.multiply("gemv", [("a", a), ("x", x), ("y", y)], None, left, right, options)
    }

    /// The shapes are known to fit.
    fn multiply(
        &self,
        call: &str,
        buffers: [Named<'_>; 3],
        bias: Option<&Buffer>,
        a: Factor,
        b: Factor,
        options: &GemmOptions,
    ) -> Result<()> {
        let c = buffers[2].1;
        let widens = buffers[0].1.dtype().size() == 2 && c.dtype() == DType::F32;
        let input = common_type(call, FLOATS, &buffers[..if widens { 2 } else { 3 }])?;
        check_apart(call, buffers[2], &buffers[..2])?;
        let (batch, m, n, k) = (a.batch.or(b.batch), a.rows, b.columns, a.columns);
        let GemmOptions { alpha, beta, tf32, activation, .. } = *options;
        if let Some(bias) = bias {
            check_shape(call, ("the bias", bias), &[n])?;
            common_type(call, FLOATS, &[buffers[2], ("the bias", bias)])?;
            check_apart(call, buffers[2], &[("the bias", bias)])?;
        }
        let uses = [buffers[0].1.read(), buffers[1].1.read(), c.write(), bias.unwrap_or(c).read()];
        let (uses, bias) = (&uses[..3 + usize::from(bias.is_some())], bias.map_or(0, |it| it.span().address));
        let result = Factor::new(c, batch, m, n, false).operand;
        let gemm = Gemm::new(input, [m, n, k], a.operand, b.operand, result);
        let gemm = Gemm {
            output: c.dtype(),
            batch: batch.unwrap_or(1),
            alpha,
            beta,
            tf32,
            bias,
            activation,
            ..gemm
        };
        // As in BLAS, the inputs are not read when they cannot matter.
        if c.elements() == 0 || k == 0 || alpha == 0.0 {
            return match gemm.epilogue() {
                Some(job) => self.0.take(uses, Op::ScaleAndMap(beta, job)),
                None => self.scale(uses, beta, c),
            };
        }
        let largest = m.max(n).max(k).max(gemm.batch);
        ensure!(
            largest <= i32::MAX as u64,
            InvalidArgument,
            "{call} takes dimensions up to {}, not {largest}; split the product with slices",
            i32::MAX
        );
        self.0.take(uses, Op::Gemm(gemm))
    }

    /// `y = alpha·x + y`, over all the elements of two buffers of one type and size.
    pub fn axpy(&self, alpha: f64, x: &Buffer, y: &Buffer) -> Result<()> {
        check_pair("axpy", FLOATS, x, y)?;
        check_apart("axpy", ("y", y), &[("x", x)])?;
        let (op, dtype, elements) = (VectorOp::Axpy { alpha, y: y.span().address }, x.dtype(), x.elements());
        self.0.take(&[x.read(), y.write()], Op::Vector { op, dtype, x: x.span().address, elements })
    }

    /// `x = alpha·x`. An `alpha` of 0 gives zeros, whatever `x` held.
    pub fn scal(&self, alpha: f64, x: &Buffer) -> Result<()> {
        common_type("scal", FLOATS, &[("x", x)])?;
        self.scale(&[x.write()], alpha, x)
    }

    /// The sum of the products of the elements, in F32 or F64. Waits for the answer.
    pub fn dot(&self, x: &Buffer, y: &Buffer) -> Result<f64> {
        check_pair("dot", WIDE_FLOATS, x, y)?;
        self.reduce("dot", &[x.read(), y.read()], x, |result| VectorOp::Dot { y: y.span().address, result })
    }

    /// The Euclidean norm of all the elements, in F32 or F64. Waits for the answer.
    pub fn nrm2(&self, x: &Buffer) -> Result<f64> {
        common_type("nrm2", WIDE_FLOATS, &[("x", x)])?;
        self.reduce("nrm2", &[x.read()], x, |result| VectorOp::Norm { result })
    }

    fn scale(&self, uses: &[Use<'_>], alpha: f64, x: &Buffer) -> Result<()> {
        self.0.take(uses, Op::scale(alpha, x.dtype(), x.span()))
    }

    fn reduce(&self, call: &str, uses: &[Use<'_>], x: &Buffer, op: impl Fn(u64) -> VectorOp) -> Result<f64> {
        self.0.context(call)?.call(|work| {
            if x.elements() == 0 {
                return work.submit(uses, |_| Ok(0.0));
            }
            let (dtype, result) = (x.dtype(), work.scratch(8)?.address);
            work.submit(uses, |stream| {
                work.driver().vector(stream, op(result), dtype, x.span().address, x.elements())
            })?;
            let bytes = &mut [0; 8][..dtype.size() as usize];
            work.read_back(result, bytes).map(|()| float_from(bytes))
        })
    }
}

fn check_pair(call: &str, allowed: &[DType], x: &Buffer, y: &Buffer) -> Result<()> {
    common_type(call, allowed, &[("x", x), ("y", y)])?;
    ensure!(
        x.elements() == y.elements(),
        InvalidArgument,
        "{call} needs the same number of elements in x and y, but they are {x} and {y}"
    );
    Ok(())
}
