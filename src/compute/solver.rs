//! Factorisations and linear systems.

use super::steps::{Form, Problem, Steps};
use super::{Named, WIDE_FLOATS, check_apart, check_shape, common_type, matrix};
use crate::backend::Method;
use crate::context::Submit;
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::memory::Buffer;

/// Dense solvers on a context, for row-major F32 and F64 matrices.
///
/// Each call waits until it knows that it has succeeded, and writes nothing before that. It changes only its
/// outputs, and an output may be an input too. A right-hand side `b` is a vector, or a matrix with a column
/// for each system. Input that holds a NaN or an infinity, or that the method cannot factor, is
/// [`ErrorKind::Numerical`](crate::ErrorKind::Numerical).
#[derive(Clone, Copy)]
pub struct Solver<'a>(pub(crate) &'a dyn Submit);

impl Solver<'_> {
    /// Finds the lower triangular `l` with `a = l·lᵀ`. Reads only the lower triangle of `a`.
    pub fn cholesky(&self, a: &Buffer, l: &Buffer) -> Result<()> {
        let problem = square("cholesky", Method::Cholesky, &[("a", a), ("l", l)])?;
        check_shape(problem.call, ("l", l), a.shape())?;
        problem.run(self.0, &[a.read(), l.write()], &|steps| {
            steps.load("a", a, Form::Lower, steps.routine.a)?;
            if let Some(order) = steps.solve(Method::Cholesky)? {
                return Err(err!(
                    Numerical,
                    "cholesky: {a} is not positive definite: its leading minor of order {order} is not positive"
                ));
            }
            steps.store(steps.routine.a, problem.m, Form::Lower, l)
        })
    }

    /// Solves `a·x = b`, given the `l` that [`cholesky`](Self::cholesky) made of `a`.
    pub fn cholesky_solve(&self, l: &Buffer, b: &Buffer, x: &Buffer) -> Result<()> {
        let problem = square("cholesky solve", Method::CholeskySolve, &[("l", l), ("b", b), ("x", x)])?;
        let problem = with_right_sides(problem, b, x)?;
        problem.run(self.0, &[l.read(), b.read(), x.write()], &|steps| {
            steps.load("l", l, Form::Lower, steps.routine.a)?;
            check_regular(steps, problem.call, l)?;
            substitute(steps, Method::CholeskySolve, b, x)
        })
    }

    /// Factors `a`, of any shape, with row exchanges, in LAPACK's form.
    ///
    /// `lu` gets U, and below the diagonal L, whose own diagonal is ones. `pivots` is I32, as long as the
    /// diagonal: counting from 1, step `i` exchanged rows `i` and `pivots[i]`.
    pub fn lu(&self, a: &Buffer, lu: &Buffer, pivots: &Buffer) -> Result<()> {
        let problem = rectangular("lu", Method::Lu, &[("a", a), ("lu", lu)])?;
        check_shape(problem.call, ("lu", lu), a.shape())?;
        check_pivots(&problem, pivots)?;
        problem.run(self.0, &[a.read(), lu.write(), pivots.write()], &|steps| {
            factor_lu(steps, problem.call, a)?;
            steps.store(steps.routine.a, problem.m, Form::Whole, lu)?;
            steps.store_side(pivots)
        })
    }

    /// Solves `a·x = b`, given what [`lu`](Self::lu) made of a square `a`.
    pub fn lu_solve(&self, lu: &Buffer, pivots: &Buffer, b: &Buffer, x: &Buffer) -> Result<()> {
        let problem = square("lu solve", Method::LuSolve, &[("lu", lu), ("b", b), ("x", x)])?;
        let problem = with_right_sides(problem, b, x)?;
        check_pivots(&problem, pivots)?;
        problem.run(self.0, &[lu.read(), pivots.read(), b.read(), x.write()], &|steps| {
            steps.load_pivots(pivots)?;
            steps.load("lu", lu, Form::Whole, steps.routine.a)?;
            check_regular(steps, problem.call, lu)?;
            substitute(steps, Method::LuSolve, b, x)
        })
    }

    /// Solves `a·x = b` for a square `a`, by LU.
    pub fn solve(&self, a: &Buffer, b: &Buffer, x: &Buffer) -> Result<()> {
        let problem = with_right_sides(square("solve", Method::Lu, &[("a", a), ("b", b), ("x", x)])?, b, x)?;
        problem.run(self.0, &[a.read(), b.read(), x.write()], &|steps| {
            factor_lu(steps, problem.call, a)?;
            substitute(steps, Method::LuSolve, b, x)
        })
    }

    /// Finds the `x` that minimises `‖a·x − b‖`, by QR. The columns of `a` must be independent.
    pub fn least_squares(&self, a: &Buffer, b: &Buffer, x: &Buffer) -> Result<()> {
        let problem = rectangular("least squares", Method::LeastSquares, &[("a", a), ("b", b), ("x", x)])?;
        ensure!(
            problem.m >= problem.n,
            InvalidArgument,
            "least squares needs at least as many rows as columns, but a is {a}; use svd"
        );
        let problem = with_right_sides(problem, b, x)?;
        problem.run(self.0, &[a.read(), b.read(), x.write()], &|steps| {
            steps.load("a", a, Form::Whole, steps.routine.a)?;
            steps.load("b", b, Form::Whole, steps.routine.b)?;
            let broke_down = steps.solve(Method::LeastSquares)?.is_some();
            ensure!(
                !broke_down && (problem.right_sides == 0 || steps.negligible_pivot()?.is_none()),
                Numerical,
                "least squares: {a} is rank deficient: its columns are dependent to working precision; use svd"
            );
            steps.store(steps.routine.b, problem.m, Form::Whole, x)
        })
    }

    /// The thin decomposition `a = u·diag(s)·vt`, with `s` descending.
    ///
    /// For an `m` by `n` matrix and `k = min(m, n)`, `u` is `m` by `k`, `s` has `k` values and `vt` is `k` by `n`.
    pub fn svd(&self, a: &Buffer, u: &Buffer, s: &Buffer, vt: &Buffer) -> Result<()> {
        let buffers = [("a", a), ("u", u), ("s", s), ("vt", vt)];
        let problem = rectangular("svd", Method::Svd { vectors: true }, &buffers)?;
        let k = problem.m.min(problem.n);
        check_shape(problem.call, ("u", u), &[problem.m, k])?;
        check_shape(problem.call, ("vt", vt), &[k, problem.n])?;
        check_apart(problem.call, buffers[1], &buffers[2..])?;
        check_apart(problem.call, buffers[2], &buffers[3..])?;
        self.decompose(problem, a, s, Some((u, vt)))
    }

    /// The `s` of [`svd`](Self::svd) alone.
    pub fn singular_values(&self, a: &Buffer, s: &Buffer) -> Result<()> {
        self.decompose(rectangular("svd", Method::Svd { vectors: false }, &[("a", a), ("s", s)])?, a, s, None)
    }

    fn decompose(
        &self,
        problem: Problem,
        a: &Buffer,
        s: &Buffer,
        vectors: Option<(&Buffer, &Buffer)>,
    ) -> Result<()> {
        // The routine takes only tall matrices. For a wide one's transpose, the two factors change places.
        let (form, vectors) = match problem.m >= problem.n {
            true => (Form::Whole, vectors),
            false => (Form::Transpose, vectors.map(|(u, vt)| (vt, u))),
        };
        let problem = Problem { m: problem.m.max(problem.n), n: problem.m.min(problem.n), ..problem };
        check_shape(problem.call, ("s", s), &[problem.n])?;
        let mut uses = vec![a.read(), s.write()];
        uses.extend(vectors.into_iter().flat_map(|(u, vt)| [u.write(), vt.write()]));
        problem.run(self.0, &uses, &|steps| {
            steps.load("a", a, form, steps.routine.a)?;
            ensure!(steps.solve(problem.method)?.is_none(), Numerical, "svd did not converge on {a}");
            if let Some((tall, small)) = vectors {
                steps.store(steps.routine.u, problem.m, form, tall)?;
                steps.store(steps.routine.vt, problem.n, form, small)?;
            }
            steps.store_side(s)
        })
    }

    /// The eigenvalues of a symmetric matrix, ascending, with the eigenvectors as the columns of `vectors`.
    /// Reads only the lower triangle of `a`.
    pub fn symmetric_eigen(&self, a: &Buffer, values: &Buffer, vectors: &Buffer) -> Result<()> {
        let buffers = [("a", a), ("values", values), ("vectors", vectors)];
        let problem = square("symmetric eigen", Method::Eigen { vectors: true }, &buffers)?;
        check_shape(problem.call, buffers[2], a.shape())?;
        check_apart(problem.call, buffers[1], &buffers[2..])?;
        self.diagonalise(problem, a, values, Some(vectors))
    }

    /// The `values` of [`symmetric_eigen`](Self::symmetric_eigen) alone.
    pub fn symmetric_eigenvalues(&self, a: &Buffer, values: &Buffer) -> Result<()> {
        let problem =
            square("symmetric eigen", Method::Eigen { vectors: false }, &[("a", a), ("values", values)])?;
        self.diagonalise(problem, a, values, None)
    }

    fn diagonalise(
        &self,
        problem: Problem,
        a: &Buffer,
        values: &Buffer,
        vectors: Option<&Buffer>,
    ) -> Result<()> {
        check_shape(problem.call, ("values", values), &[problem.n])?;
        let uses: Vec<_> = [a.read(), values.write()].into_iter().chain(vectors.map(Buffer::write)).collect();
        problem.run(self.0, &uses, &|steps| {
            steps.load("a", a, Form::Lower, steps.routine.a)?;
            ensure!(
                steps.solve(problem.method)?.is_none(),
                Numerical,
                "symmetric eigen did not converge on {a}"
            );
            if let Some(vectors) = vectors {
                steps.store(steps.routine.a, problem.n, Form::Whole, vectors)?;
            }
            steps.store_side(values)
        })
    }
}

/// The problem whose matrix is the first of these buffers, which all have its type.
fn rectangular(call: &'static str, method: Method, buffers: &[Named<'_>]) -> Result<Problem> {
    let (dtype, (m, n)) = (common_type(call, WIDE_FLOATS, buffers)?, matrix(call, buffers[0])?);
    Ok(Problem { call, method, dtype, m, n, right_sides: 0 })
}

fn square(call: &'static str, method: Method, buffers: &[Named<'_>]) -> Result<Problem> {
    let (problem, (name, buffer)) = (rectangular(call, method, buffers)?, buffers[0]);
    ensure!(problem.m == problem.n, InvalidArgument, "{call} needs {name} to be square, not {buffer}");
    Ok(problem)
}

fn with_right_sides(problem: Problem, b: &Buffer, x: &Buffer) -> Result<Problem> {
    let Problem { call, m, n, .. } = problem;
    let right_sides = match *b.shape() {
        [rows] if rows == m => 1,
        [rows, columns] if rows == m => columns,
        _ => {
            return Err(err!(
                InvalidArgument,
                "{call} needs b to be a vector or matrix of {m} rows, not {b}"
            ));
        }
    };
    check_shape(call, ("x", x), &[n, right_sides][..b.shape().len()])?;
    Ok(Problem { right_sides, ..problem })
}

fn check_pivots(problem: &Problem, pivots: &Buffer) -> Result<()> {
    common_type(problem.call, &[DType::I32], &[("pivots", pivots)])?;
    check_shape(problem.call, ("pivots", pivots), &[problem.m.min(problem.n)])
}

fn factor_lu(steps: &Steps, call: &str, a: &Buffer) -> Result<()> {
    steps.load("a", a, Form::Whole, steps.routine.a)?;
    // A breakdown leaves a zero on the diagonal.
    steps.solve(Method::Lu)?;
    check_regular(steps, call, a)
}

fn check_regular(steps: &Steps, call: &str, matrix: &Buffer) -> Result<()> {
    match steps.negligible_pivot()? {
        None => Ok(()),
        Some(column) => Err(err!(
            Numerical,
            "{call}: {matrix} is singular to working precision: the pivot of column {column} vanishes. \
             If it is only badly scaled, rescale it or use F64"
        )),
    }
}

fn substitute(steps: &Steps, method: Method, b: &Buffer, x: &Buffer) -> Result<()> {
    steps.load("b", b, Form::Whole, steps.routine.b)?;
    steps.solve(method)?;
    steps.store(steps.routine.b, steps.routine.m, Form::Whole, x)
}
