//! Recordings whose buffers are saved, restored, suspended and evicted between their runs.

use ctxpool::checkpoint::SuspendLevel;

use super::*;

on_both! {
    a_recording_wakes_its_scope_and_outlives_restore_and_suspension,
    a_run_that_has_to_wake_its_scope_keeps_its_bindings,
}

fn a_recording_wakes_its_scope_and_outlives_restore_and_suspension(backend: Backend) {
    let (rig, directory) = (Rig::on(backend), TempDir::new().unwrap());
    let model = rig.evictable("m");
    let [total, one] = ["total", "one"].map(|name| model.allocate(name, 0, DType::F32, &[1, 1]).unwrap());
    rig.lease(0).upload(&one, &[1f32]).unwrap();
    let recording = rig.record(0, |r| {
        let product = r.temporary(DType::F32, &[1, 1])?;
        r.blas().gemm(&one, &one, &product)?;
        r.blas().axpy(1.0, &product, &total)
    });
    let recording = recording.unwrap();
    let run_thrice = || {
        let ctx = rig.lease(0);
        (0..3).for_each(|_| ctx.run(&recording).unwrap());
        ctx.download_vec::<f32>(&total).unwrap()[0]
    };
    assert_eq!(run_thrice(), 3.0);
    model.checkpoint(directory.path()).unwrap();
    for expected in [6.0, 9.0] {
        evict(&model);
        assert_eq!(run_thrice(), expected);
    }
    model.restore(directory.path()).unwrap();
    assert_eq!(run_thrice(), 6.0);
    rig.suspend(SuspendLevel::Memory).unwrap();
    rig.resume().unwrap();
    assert_eq!(run_thrice(), 9.0);
    model.close().unwrap();
    assert_eq!(rig.lease(0).run(&recording).unwrap_err().kind(), ErrorKind::InvalidState);
}

fn a_run_that_has_to_wake_its_scope_keeps_its_bindings(backend: Backend) {
    let rig = Rig::on(backend);
    let model = rig.evictable("m");
    let one = model.allocate("one", 0, DType::F32, &[1]).unwrap();
    rig.lease(0).upload(&one, &[1f32]).unwrap();
    let [recorded, total] = [(); 2].map(|()| rig.device(0).unwrap().allocate(DType::F32, &[1]).unwrap());
    let recording = rig.record(0, |r| (0..2).try_for_each(|_| r.blas().axpy(1.0, &one, &recorded))).unwrap();
    for expected in [2.0, 4.0] {
        evict(&model);
        let ctx = rig.lease(0);
        ctx.run_with(&recording, &[(&recorded, &total)]).unwrap();
        assert_eq!(ctx.download_vec::<f32>(&total).unwrap(), [expected]);
    }
}
