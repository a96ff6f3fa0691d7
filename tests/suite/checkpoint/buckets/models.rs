//! Models in an object store.

use ctxpool::checkpoint::LoadOptions;

use super::super::folders::file_of;
use super::*;

#[test]
fn a_model_goes_up_in_parts_and_loads_by_its_name_or_its_folders() {
    let Some(server) = Server::start() else { return };
    let (rig, file) = (Rig::on(Backend::Host), format!("{}/model.safetensors", server.url));
    rig.put("large", &noise(1, 33 * MIB));
    let floats = rig.allocate("floats", 0, DType::F32, &[2]).unwrap();
    rig.lease(0).upload(&floats, &[1f32, -2.5]).unwrap();
    let parts = server.spoil(&["partNumber"], 1, || Fate::Reset);
    rig.export(&file).unwrap();
    assert_eq!(parts.load(SeqCst), 6);

    server.spoil(&["range: "], 1, || Fate::CutOff);
    let reader = Rig::on(Backend::Host);
    reader.load(&server.url, 0).unwrap();
    reader.expect("large", &noise(1, 33 * MIB));
    let options = LoadOptions::new().tensors(["floats"]).floats_as(DType::BF16);
    reader.scope("half").unwrap().load_with(&file, 0, &options).unwrap();
    reader.expect("half/floats", &[0x80, 0x3f, 0x20, 0xc0]);
    assert_fails(reader.load(format!("{}/absent", server.url), 0), ErrorKind::Checkpoint, "NoSuchKey");

    // An export that fails calls its upload off, and leaves the old object.
    let called_off = Arc::new(AtomicU64::new(0));
    let seen = called_off.clone();
    server.decide(move |request| {
        seen.fetch_add(request.starts_with("DELETE ").into(), SeqCst);
        if request.contains("partNumber=2") { Fate::Answered(403) } else { Fate::Passed }
    });
    rig.put("large", &noise(2, 33 * MIB));
    assert_fails(rig.export(&file), ErrorKind::Checkpoint, "403");
    reader.load(&file, 0).unwrap();
    reader.expect("large", &noise(1, 33 * MIB));
    assert_eq!(called_off.load(SeqCst), 1);
}

#[test]
fn a_bucket_has_the_rules_of_a_folder() {
    let Some(server) = Server::start().map(Arc::new) else { return };
    let (rig, url) = (Rig::on(Backend::Host), &server.url);
    server.put("run/m-00001-of-00002.safetensors", &file_of(&[("a", 1)], &[]));
    assert_fails(rig.load(url, 0), ErrorKind::Checkpoint, "number 2 is missing");
    server.put("run/m-00002-of-00002.safetensors", &file_of(&[("b", 2)], &[]));
    let index =
        br#"{"weight_map": {"a": "m-00001-of-00002.safetensors", "b": "m-00002-of-00002.safetensors"}}"#;
    server.put("run/m.safetensors.index.json", index);
    assert_eq!(rig.load(url, 0).unwrap().len(), 2);

    // The second range that is asked of it is its data.
    let publisher = Arc::downgrade(&server);
    server.spoil(&["m-00002", "range: "], 1, move || {
        publisher.upgrade().unwrap().put("run/m-00002-of-00002.safetensors", &file_of(&[("b", 9)], &[]));
        Fate::Passed
    });
    assert_fails(rig.load(url, 0), ErrorKind::Checkpoint, "changed while it was being loaded");
    rig.expect("b", &[2]);
    rig.checkpoint(format!("{url}-2")).unwrap();
    assert_fails(rig.load(format!("{url}-2"), 0), ErrorKind::Checkpoint, "restore it instead");
    assert_fails(
        rig.export(format!("{url}-2/ctxpool-head.json")),
        ErrorKind::InvalidArgument,
        "part of a checkpoint",
    );
}
