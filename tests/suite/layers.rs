//! Products with a bias and an activation, and conversion between the floats.

use ctxpool::DType::{BF16, F16, F32, F64, I32};
use ctxpool::ErrorKind::InvalidArgument;
use ctxpool::{Activation, Backend, GemmOptions};
use half::{bf16, f16};

use crate::matrices::{Desk, Matrix, assert_fails, tolerance, upload};

on_both! {
    fused_products_agree_with_the_reference,
    a_batch_a_view_as_bias_and_an_empty_product_are_fused_too,
    a_bad_bias_is_refused,
    copies_and_transfers_round_to_the_nearest,
}

fn activated(matrix: &Matrix, bias: &[f64], activation: Activation) -> Matrix {
    Matrix::from_fn(matrix.rows, matrix.columns, |row, column| {
        let x = matrix.at(row, column) + bias[column];
        match activation {
            Activation::Relu => x.max(0.0),
            Activation::Gelu => {
                x / (1.0 + (-(8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x)).exp())
            }
            _ => x,
        }
    })
}

fn fused_products_agree_with_the_reference(backend: Backend) {
    let desk = Desk::new(backend);
    for (input, output) in [(F32, F32), (F64, F64), (F16, F16), (BF16, BF16), (F16, F32), (BF16, F32)] {
        for [m, k, n] in [[1, 3, 5], [7, 33, 9], [16, 64, 128]] {
            let (a, b) = (desk.random(input, m, k), desk.random(input, k, n));
            let (old, bias) = (desk.random(output, m, n), desk.random(output, 1, n).values);
            let (left, right, row) = (desk.put(input, &a), desk.put(input, &b), desk.vector(output, &bias));
            let product = a.times(&b).mix(0.5, -1.0, &old);
            for activation in [Activation::None, Activation::Relu, Activation::Gelu] {
                let options = GemmOptions::new().alpha(0.5).beta(-1.0).activation(activation);
                let [with, without] = [(); 2].map(|()| desk.put(output, &old));
                desk.ctx.blas().gemm_with_bias(&left, &right, &row, &with, &options).unwrap();
                desk.ctx.blas().gemm_with(&left, &right, &without, &options).unwrap();
                // cuBLASLt's GELU takes the hardware's rough tanh.
                let allowed = tolerance(output).max(if activation == Activation::Gelu { 1e-4 } else { 0.0 });
                desk.get(&with).assert_near(&activated(&product, &bias, activation), allowed);
                desk.get(&without).assert_near(&activated(&product, &vec![0.0; n], activation), allowed);
            }
        }
    }
}

fn a_batch_a_view_as_bias_and_an_empty_product_are_fused_too(backend: Backend) {
    let desk = Desk::new(backend);
    let (relu, blas) = (GemmOptions::new().activation(Activation::Relu), desk.ctx.blas());
    let (a, b, biases) = (desk.random(F32, 12, 8), desk.random(F32, 8, 8), desk.random(F32, 1, 9).values);
    let (left, right, all) =
        (upload(&desk.ctx, F32, &[3, 4, 8], &a.values), desk.put(F32, &b), desk.vector(F32, &biases));
    for from in [0, 1] {
        let (bias, values, c) =
            (all.slice(from as u64, 8).unwrap(), &biases[from..], desk.blank(F32, &[3, 4, 8]));
        blas.gemm_with_bias(&left, &right, &bias, &c, &relu).unwrap();
        desk.get(&c).assert_near(&activated(&a.times(&b), values, Activation::Relu), tolerance(F32));
        let [none, nothing, c] = [[2, 0], [0, 8], [2, 8]].map(|shape| desk.blank(F32, &shape));
        blas.gemm_with_bias(&none, &nothing, &bias, &c, &relu).unwrap();
        assert_eq!(desk.get(&c), activated(&Matrix::from_fn(2, 8, |_, _| 0.0), values, Activation::Relu));
    }
}

#[test]
fn the_host_rounds_a_fused_product_only_once() {
    let desk = Desk::new(Backend::Host);
    let [a, b, c] = [350.0, 200.0, 0.0].map(|value| upload(&desk.ctx, F16, &[1, 1], &[value]));
    desk.ctx.blas().gemm_with_bias(&a, &b, &desk.vector(F16, &[-10000.0]), &c, &GemmOptions::new()).unwrap();
    assert_eq!(desk.get(&c).values, [60000.0]);
}

fn a_bad_bias_is_refused(backend: Backend) {
    let desk = Desk::new(backend);
    let [a, b, c] = [(); 3].map(|()| desk.blank(F32, &[2, 2]));
    let row = c.slice(0, 1).unwrap().reshape(&[2]).unwrap();
    for bias in [desk.blank(F32, &[3]), desk.blank(F16, &[2]), desk.blank(F32, &[2, 2]), row] {
        assert_fails(
            desk.ctx.blas().gemm_with_bias(&a, &b, &bias, &c, &GemmOptions::new()),
            InvalidArgument,
            "the bias",
        );
    }
}

fn copies_and_transfers_round_to_the_nearest(backend: Backend) {
    let desk = Desk::new(backend);
    // Every half, and the floats at and beside its midpoint with the next: ties, subnormals, overflow and NaN.
    let around = |value: f32, half: u32| {
        [0, half - 1, half, half + 1].map(|more| f32::from_bits(value.to_bits() | more))
    };
    let around_both =
        |bits| [around(f16::from_bits(bits).into(), 1 << 12), around(bf16::from_bits(bits).into(), 1 << 15)];
    let floats: Vec<f32> = (0..=u16::MAX).flat_map(around_both).flatten().collect();
    let new = |dtype| desk.ctx.device().allocate(dtype, &[floats.len() as u64]).unwrap();
    let round = |dtype, value: f32| match dtype {
        F16 => f16::from_f32(value).to_f32(),
        BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    };
    let expect = |buffer, expected: &dyn Fn(f32) -> f32| {
        for (&value, found) in floats.iter().zip(desk.ctx.download_vec::<f32>(&buffer).unwrap()) {
            let expected = expected(value);
            assert!(
                found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()),
                "{value} gave {found}"
            );
        }
    };
    for from in [F32, F16, BF16] {
        let source = new(from);
        desk.ctx.upload(&source, &floats).unwrap();
        for to in [F32, F16, BF16] {
            let target = new(to);
            desk.ctx.copy(&source, &target).unwrap();
            expect(target, &|value| round(to, round(from, value)));
        }
    }
    let (halves, mut two) = (new(BF16), [0f32; 2]);
    desk.ctx.upload_at(&halves, 3, &[1.5f32, -2.0]).unwrap();
    desk.ctx.download_at(&halves, 2, &mut two).unwrap();
    assert_eq!(two, [0.0, 1.5]);
    assert_fails(desk.ctx.copy(&halves, &new(I32)), InvalidArgument, "same type");
    assert_fails(desk.ctx.download_vec::<f64>(&halves), InvalidArgument, "do not match");
}
