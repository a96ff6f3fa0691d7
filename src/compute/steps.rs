//! The steps that solver calls are made of.
//!
//! LAPACK's routines are column-major and destroy their input. So a call copies its matrices into scratch
//! memory, transposing them on the way, and copies the results out only once it knows them to be good.

use super::float_from;
use crate::backend::{Method, RawStream, Rearrange, Routine, Span, Transfer};
use crate::context::{Submit, Work};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Use};

/// What a call will ask of the solver. Of its methods, `method` needs the most workspace.
pub(super) struct Problem {
    pub call: &'static str,
    pub method: Method,
    pub dtype: DType,
    pub m: u64,
    pub n: u64,
    pub right_sides: u64,
}

/// How a matrix is taken on its way into or out of scratch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Whole,
    /// The lower triangle, with zeros above it.
    Lower,
    /// The transpose, which in the other order of storage is the same bytes.
    Transpose,
}

/// One call's scratch memory and stream.
pub(super) struct Steps<'a> {
    work: &'a Work<'a>,
    stream: RawStream,
    call: &'static str,
    pub routine: Routine,
    workspace: Span,
    /// A `u32` that tells of input that is not finite.
    flag: u64,
    diagonal: u64,
}

impl Problem {
    /// Runs `body` in order with the other uses of the buffers, unless there is nothing to solve.
    pub fn run(
        &self,
        submit: &dyn Submit,
        uses: &[Use<'_>],
        body: &dyn Fn(&Steps) -> Result<()>,
    ) -> Result<()> {
        let Problem { call, method, dtype, m, n, right_sides } = *self;
        if m == 0 || n == 0 {
            return submit.call(|work| work.submit(uses, |_| Ok(())));
        }
        let columns = n.max(right_sides);
        ensure!(
            m * columns <= i32::MAX as u64,
            InvalidArgument,
            "{call} takes matrices of up to {} elements, not {m} by {columns}",
            i32::MAX
        );
        let vectors = u64::from(method == Method::Svd { vectors: true });
        submit.call(|work| {
            work.check(uses, false)?;
            let mut routine =
                Routine { method, dtype, m, n, right_sides, a: 0, b: 0, side: 0, u: 0, vt: 0, info: 0 };
            let workspace = work.driver().solver_workspace(work.stream().raw(), &routine)?;
            let elements = [2, m * n, m * right_sides, n, n, vectors * m * n, vectors * n * n];
            let sizes = elements.map(|elements| (elements * dtype.size()).next_multiple_of(256));
            let mut next = work.scratch(sizes.iter().sum::<u64>() + workspace)?.address;
            let [status, a, b, side, diagonal, u, vt] = sizes.map(|size| {
                next += size;
                next - size
            });
            routine = Routine { a, b, side, u, vt, info: status, ..routine };
            let (work, workspace) = (&*work, Span { address: next, bytes: workspace });
            work.submit(uses, |stream| {
                work.driver().zero(stream, Span { address: status, bytes: 8 })?;
                body(&Steps { work, stream, call, routine, workspace, flag: status + 4, diagonal })
            })
        })
    }
}

/// A vector counts as one column.
fn extent(buffer: &Buffer) -> (u64, u64) {
    (buffer.shape()[0], buffer.shape().get(1).copied().unwrap_or(1))
}

impl Steps<'_> {
    fn plain_copy(&self, from: u64, from_stride: u64, to: u64, (rows, columns): (u64, u64)) -> Rearrange {
        let wide = self.routine.dtype == DType::F64;
        Rearrange {
            from,
            from_stride,
            to,
            rows,
            columns,
            flag: 0,
            wide,
            transpose: false,
            keep_below: true,
            keep_above: true,
        }
    }

    fn rearrange(&self, job: Rearrange) -> Result<()> {
        if job.rows == 0 || job.columns == 0 {
            Ok(())
        } else {
            self.work.driver().rearrange(self.stream, &job)
        }
    }

    fn read_i32(&self, address: u64) -> Result<i32> {
        let mut bytes = [0; 4];
        self.work.read_back(address, &mut bytes).map(|()| i32::from_le_bytes(bytes))
    }

    /// Copies an input to `to`, column-major. The iterative methods could spin on a NaN, so none gets through.
    pub fn load(&self, name: &str, buffer: &Buffer, form: Form, to: u64) -> Result<()> {
        let (rows, columns) = extent(buffer);
        self.rearrange(Rearrange {
            flag: self.flag,
            transpose: form != Form::Transpose,
            keep_above: form != Form::Lower,
            ..self.plain_copy(buffer.span().address, columns, to, (rows, columns))
        })?;
        ensure!(
            self.read_i32(self.flag)? == 0,
            Numerical,
            "{}: {name}, {buffer}, holds a NaN or an infinity",
            self.call
        );
        Ok(())
    }

    /// Fills an output from the column-major matrix at `from`, whose columns are `stride` elements apart.
    pub fn store(&self, from: u64, stride: u64, form: Form, buffer: &Buffer) -> Result<()> {
        let (rows, columns) = extent(buffer);
        let extent = if form == Form::Transpose { (rows, columns) } else { (columns, rows) };
        self.rearrange(Rearrange {
            transpose: form != Form::Transpose,
            keep_below: form != Form::Lower,
            ..self.plain_copy(from, stride, buffer.span().address, extent)
        })
    }

    /// Copies the pivots or values out.
    pub fn store_side(&self, buffer: &Buffer) -> Result<()> {
        let Span { address, bytes } = buffer.span();
        self.work.driver().copy(self.stream, Transfer { from: self.routine.side, to: address, bytes })
    }

    /// Copies pivots in. One that is out of range would make the GPU fault.
    pub fn load_pivots(&self, pivots: &Buffer) -> Result<()> {
        let (Span { address, bytes }, Routine { side, n, .. }) = (pivots.span(), self.routine);
        self.work.driver().copy(self.stream, Transfer { from: address, to: side, bytes })?;
        let mut rows = vec![0i32; n as usize];
        self.work.read_back(side, bytemuck::cast_slice_mut(&mut rows))?;
        for (step, row) in rows.into_iter().enumerate() {
            ensure!(
                (step as i32 + 1..=n as i32).contains(&row),
                InvalidArgument,
                "{}: pivot {step} is {row}, not a row from {} to {n}; pass the pivots that lu gave",
                self.call,
                step + 1
            );
        }
        Ok(())
    }

    /// Runs a method. Gives LAPACK's `info` if it broke down.
    pub fn solve(&self, method: Method) -> Result<Option<i32>> {
        let solves = matches!(method, Method::CholeskySolve | Method::LuSolve | Method::LeastSquares);
        if solves && self.routine.right_sides == 0 {
            return Ok(None);
        }
        self.work.driver().solve(self.stream, &Routine { method, ..self.routine }, self.workspace)?;
        let info = self.read_i32(self.routine.info)?;
        ensure!(info >= 0, Internal, "{}: the solver refused its argument {}", self.call, -info);
        Ok((info > 0).then_some(info))
    }

    /// The first entry on the diagonal of the factor in `a` that is lost in rounding: beside the largest of
    /// them, and beside the entries above it, which clears a column that is merely on a small scale.
    ///
    /// LAPACK reports only an exact zero, which rounding nearly always hides.
    pub fn negligible_pivot(&self) -> Result<Option<usize>> {
        let Routine { dtype, m, n, a, .. } = self.routine;
        let sizes = |address: u64, count: u64| -> Result<Vec<f64>> {
            let mut bytes = vec![0; (count * dtype.size()) as usize];
            self.work.read_back(address, &mut bytes)?;
            Ok(bytes.chunks(dtype.size() as usize).map(|entry| float_from(entry).abs()).collect())
        };
        let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let noise =
            |sizes: &[f64]| 2.0 * (m as f64).sqrt() * epsilon * sizes.iter().copied().fold(0.0, f64::max);

        self.rearrange(self.plain_copy(a, m + 1, self.diagonal, (m.min(n), 1)))?;
        let pivots = sizes(self.diagonal, m.min(n))?;
        let suspect = noise(&pivots);
        for (column, pivot) in (0..).zip(pivots) {
            if pivot.is_nan()
                || pivot <= suspect && pivot <= noise(&sizes(a + column * m * dtype.size(), column + 1)?)
            {
                return Ok(Some(column as usize));
            }
        }
        Ok(None)
    }
}
