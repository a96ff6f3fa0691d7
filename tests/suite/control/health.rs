//! Health, asked for in the process.

use ctxpool::checkpoint::SuspendLevel;
use ctxpool::testing::Faults;
use ctxpool::{Backend, DType, DeviceState, Runtime};

use super::eventually;

on_both!(health_opens_no_device_and_asks_nothing_of_a_suspended_driver);

fn health_opens_no_device_and_asks_nothing_of_a_suspended_driver(backend: Backend) {
    let faults = Faults::new();
    let gpu = Runtime::builder().backend(backend).faults(&faults).open().unwrap();
    let health = gpu.health();
    assert_eq!((health.backend, health.devices.len()), (backend, gpu.devices().len()));
    assert_eq!((health.devices[0].state, faults.calls()), (DeviceState::Unopened, 0));
    assert!(backend == Backend::Host || health.driver.number >= 12_000, "{health:?}");

    gpu.allocate("weights", 0, DType::F32, &[4]).unwrap();
    assert_eq!(gpu.health().devices[0].state, DeviceState::Ready);
    gpu.suspend(SuspendLevel::Memory).unwrap();
    let (calls, health) = (faults.calls(), gpu.health());
    assert_eq!(
        (health.suspended, health.devices[0].state),
        (Some(SuspendLevel::Memory), DeviceState::Suspended)
    );
    assert!(health.is_healthy());
    assert_eq!(faults.calls(), calls);
}

#[test]
fn health_answers_while_a_suspension_is_stuck_in_the_driver() {
    let faults = Faults::new();
    let gpu = Runtime::builder().backend(Backend::Host).faults(&faults).open().unwrap();
    gpu.allocate("weights", 0, DType::F32, &[4]).unwrap();
    faults.hold("release_process");
    std::thread::scope(|threads| {
        let suspending = threads.spawn(|| gpu.suspend(SuspendLevel::Full));
        eventually(|| faults.calls_to("release_process") == 1);
        let (health, was_stuck) = (gpu.health(), !suspending.is_finished());
        faults.heal();
        assert!(was_stuck && health.is_healthy());
        suspending.join().unwrap().unwrap();
    });
    assert_eq!(gpu.health().suspended, Some(SuspendLevel::Full));
    assert_eq!(faults.calls_while_released(), [""; 0]);
}
