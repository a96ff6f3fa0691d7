//! Loading part of a model, and as another type.

use std::fs;

use ctxpool::checkpoint::LoadOptions;
use half::{bf16, f16};
use parking_lot::Mutex;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use super::*;

const FLOATS: [(DType, Dtype); 3] =
    [(DType::F32, Dtype::F32), (DType::F16, Dtype::F16), (DType::BF16, Dtype::BF16)];

/// A folder with a model of flat tensors, in which `head` is another name for `embed`.
fn model(tensors: &[(&str, Dtype, Vec<u8>)]) -> TempDir {
    let views = tensors.iter().map(|(name, dtype, data)| {
        (*name, TensorView::new(*dtype, vec![data.len() * 8 / dtype.bitsize()], data).unwrap())
    });
    let (folder, ties) = (in_memory(), [("head".to_owned(), "embed".to_owned())]);
    safetensors::serialize_to_file(views, Some(ties.into()), &folder.path().join("model.safetensors"))
        .unwrap();
    folder
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype {
        DType::F16 => values.iter().flat_map(|&it| f16::from_f32(it).to_le_bytes()).collect(),
        DType::BF16 => values.iter().flat_map(|&it| bf16::from_f32(it).to_le_bytes()).collect(),
        _ => values.iter().flat_map(|it| it.to_le_bytes()).collect(),
    }
}

on_both!(
    each_float_type_loads_as_each_other,
    a_value_that_would_overflow_fails_the_load_with_nothing_changed,
);

fn each_float_type_loads_as_each_other(backend: Backend) {
    // Exact in all three types, with a period that no piece is a multiple of.
    let values: Vec<f32> = (0..251).map(|it| (it - 125) as f32 / 8.0).chain([f32::INFINITY, -0.0]).collect();
    // The first is more than one job, and the second more than one piece.
    let repeats = [34_000, 300, 1];
    let data = |at: usize, dtype| encode(dtype, &values).repeat(repeats[at]);
    let mut tensors: Vec<_> =
        (0..3).map(|at| (FLOATS[at].0.name(), FLOATS[at].1, data(at, FLOATS[at].0))).collect();
    tensors.extend([
        ("wide", Dtype::F64, noise(1, 24)),
        ("ids", Dtype::I16, noise(2, 6)),
        ("none", Dtype::F32, vec![]),
    ]);
    let folder = model(&tensors);
    for (to, _) in FLOATS {
        let rig = Rig::on(backend);
        let loaded = rig.load_with(&folder, 0, &LoadOptions::new().floats_as(to)).unwrap();
        for (at, (from, _)) in FLOATS.into_iter().enumerate() {
            assert_eq!(loaded[from.name()].dtype(), to);
            rig.expect(from.name(), &data(at, to));
        }
        rig.expect("wide", &noise(1, 24));
        rig.expect("ids", &noise(2, 6));
        assert_eq!((loaded["none"].dtype(), loaded["ids"].dtype()), (to, DType::I16));
    }
}

#[test]
fn values_round_to_the_nearest_and_ties_to_even() {
    let bits = |to, values: &[f32]| {
        let (rig, folder) = (Rig::on(Backend::Host), model(&[("w", Dtype::F32, encode(DType::F32, values))]));
        let loaded = rig.load_with(&folder, 0, &LoadOptions::new().floats_as(to)).unwrap();
        rig.read(&loaded["w"]).chunks(2).map(|it| u16::from_le_bytes([it[0], it[1]])).collect::<Vec<_>>()
    };
    let around_one = |step: f32| [0.5, 0.75, 1.5].map(|steps| 1.0 + steps * step);
    assert_eq!(bits(DType::BF16, &around_one(1.0 / 128.0)), [0x3f80, 0x3f81, 0x3f82]);
    assert_eq!(bits(DType::F16, &around_one(1.0 / 1024.0)), [0x3c00, 0x3c01, 0x3c02]);
    assert_eq!(bits(DType::F16, &[65519.0, 1e-9, f32::NEG_INFINITY, f32::NAN]), [0x7bff, 0, 0xfc00, 0x7e00]);
}

fn a_value_that_would_overflow_fails_the_load_with_nothing_changed(backend: Backend) {
    let cases =
        [(FLOATS[0], DType::F16, 65520.0), (FLOATS[2], DType::F16, -1e9), (FLOATS[0], DType::BF16, f32::MIN)];
    for ((from, stored), to, value) in cases {
        let of = |first: f32, last: f32| {
            let mask = [vec![f32::INFINITY; 70_000], vec![last]].concat();
            model(&[("a", stored, encode(from, &[first])), ("mask", stored, encode(from, &mask))])
        };
        let (rig, options) = (Rig::on(backend), LoadOptions::new().floats_as(to));
        rig.load_with(of(1.0, 0.0), 0, &options).unwrap();
        let error = rig.load_with(of(2.0, value), 0, &options).unwrap_err().to_string();
        assert!(error.starts_with("\"mask\"") && error.contains(&format!("infinite as {to}")), "{error}");
        rig.expect("a", &encode(to, &[1.0]));
    }
}

#[test]
fn only_the_chosen_tensors_are_read_and_a_slip_is_refused() {
    let names = ["embed", "layer.1.b", "layer.1.w", "layer.10.w", "layer.2.w"];
    let folder = model(&names.map(|name| (name, Dtype::U8, name.as_bytes().to_vec())));
    let (rig, told) = (Rig::on(Backend::Host), Arc::new(Mutex::new(None)));
    let last = told.clone();
    let options = LoadOptions::new().progress(move |it| *last.lock() = Some((it.done_bytes, it.total_bytes)));
    let load = |patterns: &[&str]| rig.load_with(&folder, 0, &options.clone().tensors(patterns.to_vec()));
    for (patterns, cause) in [
        (&["embed", "layer.1"][..], "names such as \"layer.1.b\""),
        (&["layer.*.w"], "with * at the end"),
        (&["decoder*"], "\"decoder*\""),
        (&["head"], "tied name \"embed\""),
        (&[], "is empty"),
    ] {
        let error = load(patterns).unwrap_err().to_string();
        assert!(error.contains(cause) && rig.buffer("embed").is_err(), "{error}");
    }
    let loaded = load(&["layer.1.*", "layer.2.w", "layer.1.w"]).unwrap();
    assert_eq!(loaded.keys().collect::<Vec<_>>(), ["layer.1.b", "layer.1.w", "layer.2.w"]);
    loaded.keys().for_each(|name| rig.expect(name, name.as_bytes()));
    assert_eq!(*told.lock(), Some((27, 27)));

    let (elsewhere, file) = (in_memory(), "part.safetensors");
    rig.export(elsewhere.path().join(file)).unwrap();
    let (_, header) = SafeTensors::read_metadata(&fs::read(elsewhere.path().join(file)).unwrap()).unwrap();
    assert!(!header.metadata().as_ref().unwrap().contains_key("head"), "a tie to a tensor that is not there");
    assert_eq!(load(&["*"]).unwrap().len(), names.len());
}
