//! `Faults`, a class of the Java tests: fault injection for a runtime that was opened with it.

use std::sync::Arc;

use super::runtime::Hosted;
use crate::error::{ErrorKind, Result, err};
use crate::testing::Faults;

fn faults(hosted: &Hosted) -> Result<&Faults> {
    hosted.faults.as_ref().ok_or_else(|| err!(InvalidState, "the runtime was opened without fault injection"))
}

natives! { Faults;
    /// The calls to one method of the driver, or to all.
    plain fn calls(hosted: Arc<Hosted>, method: Option<String>) -> u64 {
        faults(&hosted).map(|faults| method.map_or(faults.calls(), |method| faults.calls_to(&method)))
    }

    plain fn openedDevices(hosted: Arc<Hosted>) -> Vec<i32> {
        Ok(faults(&hosted)?.opened_devices().into_iter().map(|device| device as i32).collect())
    }

    plain fn mappedBytes(hosted: Arc<Hosted>, device: i32) -> u64 {
        Ok(faults(&hosted)?.mapped_bytes(device as usize))
    }

    plain fn injected(hosted: Arc<Hosted>) -> u64 {
        Ok(faults(&hosted)?.injected())
    }

    plain fn failNth(hosted: Arc<Hosted>, n: u64) {
        faults(&hosted).map(|faults| faults.fail_nth(n, ErrorKind::Driver))
    }

    plain fn hold(hosted: Arc<Hosted>, method: String) {
        faults(&hosted).map(|faults| faults.hold(method.leak()))
    }

    plain fn heal(hosted: Arc<Hosted>) {
        faults(&hosted).map(Faults::heal)
    }

    plain fn poison(hosted: Arc<Hosted>, device: i32) {
        faults(&hosted).map(|faults| faults.poison(device as usize))
    }

    plain fn refuseFrom(nth: u64) {
        crate::testing::refuse_from(nth);
        Ok(())
    }

    plain fn panic() {
        panic!("asked for by a test")
    }
}
