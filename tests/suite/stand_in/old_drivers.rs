//! Drivers and cards that lack something, or are not there.

use ctxpool::ErrorKind::{Driver, InvalidArgument, Unsupported};
use ctxpool::checkpoint::SuspendLevel;

use super::*;

#[test]
fn with_no_driver_or_no_card_auto_takes_the_host_and_a_broken_driver_is_an_error() {
    let machines = || {
        [
            ("no NVIDIA driver", Machine::with_cards(&[90]).remove("lib/libcuda.so.1")),
            ("sees no GPU", Machine::with_cards(&[])),
            ("broken", Machine::with_cards(&[90]).write("lib/libcuda.so.1", "half a download")),
        ]
    };
    on_each(machines, |cause| match cause {
        "broken" => assert_fails(Runtime::open(), Driver, "libcuda.so.1 does not load"),
        _ => {
            assert_fails(cuda().open(), Unsupported, cause);
            assert_eq!(Runtime::open().unwrap().health().backend, Backend::Host);
        }
    });
}

#[test]
fn a_driver_before_525_is_refused() {
    on(
        || Machine::with_cards(&[80]).driver(11_080),
        || assert_fails(cuda().open(), Unsupported, "serves CUDA 11.8, and ctxpool needs 12.0 (driver 525)"),
    );
}

#[test]
fn a_card_before_capability_6_is_refused_and_its_neighbour_works() {
    on(
        || Machine::with_cards(&[52, 60]),
        || {
            let rig = Rig::new(cuda());
            assert_fails(
                rig.gpu.allocate("x", 0, DType::F32, &[1]),
                Unsupported,
                "5.2, and ctxpool needs 6.0",
            );
            rig.put("y", 1, &[1], &[3.]);
            assert_eq!(rig.get("y"), [3.]);
        },
    );
}

#[test]
fn driver_550_refuses_partitions_at_open_and_a_full_suspend_before_anything_changes() {
    on(
        || Machine::with_cards(&[80]).driver(12_040).toolkit(12, "lib").toolkit(13, "lib"),
        || {
            assert_fails(cuda().partitions(&[32, 76]).open(), Unsupported, "driver 555 (CUDA 12.5)");
            let rig = Rig::new(cuda());
            assert_fails(rig.gpu.suspend(SuspendLevel::Full), Unsupported, "driver 570");
            rig.multiply(0).unwrap();
            assert_eq!(rig.gpu.health().cublas.number, 120_101);
        },
    );
}

#[test]
fn partitions_that_a_card_cannot_give_are_refused_at_open_and_the_advice_works() {
    on(
        || Machine::with_cards(&[70, 80, 90]).driver(12_050).toolkit(12, "lib"),
        || {
            let cases: [(usize, &[u32], &str, &[u32]); 5] = [
                (0, &[3, 5], "7.x use multiples of 2;", &[2, 6]),
                (1, &[4, 6], "8.x use multiples of 4;", &[4, 12]),
                (1, &[2, 104], "one partition may instead take all", &[2, 106]),
                (2, &[12, 20], "9.x use multiples of 8;", &[8, 24]),
                (2, &[64, 64], "let one partition take all", &[64, 68]),
            ];
            for (card, refused, advice, advised) in cases {
                assert_fails(cuda().devices(&[card]).partitions(refused).open(), InvalidArgument, advice);
                let rig = Rig::new(cuda().devices(&[card]).partitions(advised));
                (0..advised.len()).for_each(|device| rig.multiply(device).unwrap());
            }
        },
    );
}
