//! The limit on what is taken from the driver, and the rungs of the ladder.

use super::*;

on_both!(
    scattered_survivors_never_take_more_than_the_mapped_limit,
    scopes_are_evicted_to_keep_to_the_mapped_limit_or_the_card
);

fn scattered_survivors_never_take_more_than_the_mapped_limit(backend: Backend) {
    let rig = Rig::with(Runtime::builder().backend(backend).devices(&[0]).mapped_limit(64 * SIZE));
    let allocate = |bytes| rig.device(0).unwrap().allocate_uninitialized(DType::U8, &[bytes]);
    let mut small: Vec<Buffer> = (0..128).map(|_| allocate(SIZE / 2).unwrap()).collect();
    small.retain(|buffer| buffer.address().unwrap().is_multiple_of(2 * SIZE));
    assert_fails(allocate(2 * SIZE), ErrorKind::OutOfMemory, "The cause is fragmentation: 48 MiB");
    assert_eq!(rig.faults.mapped_bytes(0), 64 * SIZE);
    drop(small);

    // What large buffers free is usable for any size, and in any arena.
    let mut large: Vec<Option<Buffer>> = (0..8).map(|_| allocate(8 * SIZE).ok()).collect();
    large.iter_mut().step_by(2).for_each(|buffer| drop(buffer.take().unwrap()));
    let _both = (allocate(20 * SIZE).unwrap(), rig.allocate("named", 0, DType::U8, &[12 * SIZE]).unwrap());
    assert_eq!(rig.faults.mapped_bytes(0), 64 * SIZE);
    assert!(!allocate(1).unwrap_err().to_string().contains("fragment"));
}

fn scopes_are_evicted_to_keep_to_the_mapped_limit_or_the_card(backend: Backend) {
    for by_limit in [true, false] {
        let builder = Runtime::builder().backend(backend).devices(&[0]);
        let rig = Rig::with(if by_limit { builder.mapped_limit(6 * SIZE) } else { builder });
        if !by_limit {
            rig.faults.set_free_memory(0, 6 * SIZE);
        }
        let _models = rig.models::<8>();
        for seed in (0..8).chain(0..8) {
            rig.expect(&format!("m{seed}/w"), &noise(seed, MIB));
            assert!(rig.faults.mapped_bytes(0) <= 6 * SIZE);
        }
        assert_eq!(rig.residency_stats().scopes(Residency::Device), 3);
    }
}

#[test]
fn idle_contexts_scratch_goes_before_an_allocation_fails() {
    let rig = Rig::with(Runtime::builder().backend(Backend::Host).mapped_limit(4 * SIZE));
    let (device, ctx) = (rig.device(0).unwrap(), rig.lease(0));
    ctx.blas().nrm2(&device.allocate(DType::F32, &[4]).unwrap()).unwrap();
    drop(ctx);
    assert_eq!((device.used_bytes(), rig.faults.mapped_bytes(0)), (0, 2 * SIZE));
    rig.allocate("all", 0, DType::U8, &[4 * SIZE]).unwrap();
}

#[test]
fn a_reservation_evicts_and_then_asks_the_application_until_it_fits() {
    let spare = Arc::new(std::sync::Mutex::new(Vec::<Buffer>::new()));
    let own = spare.clone();
    let rig =
        Rig::with(holding(4, Backend::Host).on_memory_pressure(move |_, _| drop(own.lock().unwrap().pop())));
    let [model] = rig.models();
    spare
        .lock()
        .unwrap()
        .extend((0..3).map(|_| rig.device(0).unwrap().allocate(DType::U8, &[SIZE]).unwrap()));
    let left_after = |bytes| {
        drop(rig.acquire(&AcquireOptions::new().reserve_bytes(bytes)).unwrap());
        (model.residency(), spare.lock().unwrap().len())
    };
    assert_eq!(left_after(SIZE), (Residency::Host, 3));
    assert_eq!(left_after(3 * SIZE), (Residency::Host, 1));
}

#[test]
fn another_threads_transfer_does_not_make_a_pinned_buffer_fail() {
    let rig = Rig::with(Runtime::builder().backend(Backend::Host).host_memory_limit(SIZE));
    let buffer = rig.allocate("w", 0, DType::U8, &[SIZE]).unwrap();
    let copies = rig.faults.calls_to("copy");
    rig.faults.hold("copy");
    let outcome = std::thread::scope(|threads| {
        threads.spawn(|| rig.lease(0).upload(&buffer, &noise(0, MIB)).unwrap());
        eventually(|| rig.faults.calls_to("copy") > copies);
        let outcome = rig.device(0).unwrap().allocate_pinned(SIZE);
        rig.faults.heal();
        outcome
    });
    assert!(outcome.is_ok() && rig.device(0).unwrap().allocate_pinned(SIZE).is_err());
}
