//! Several cards, with and without paths between them, and WSL2.

use ctxpool::ErrorKind::Unsupported as NoPath;
use ctxpool::PeerAccess::{Disabled, Enabled, Unsupported};
use ctxpool::Task;
use ctxpool::checkpoint::{CheckpointOptions, RestoreOptions, SuspendLevel};

use super::*;

fn three_cards() -> Machine {
    Machine::with_cards(&[90, 80, 86]).toolkit(13, "lib")
}

fn topologies() -> [(&'static str, Machine); 3] {
    [
        ("paths", three_cards().set("STAND_IN_PEERS", 1)),
        ("no paths", three_cards()),
        ("WSL2", three_cards().set("STAND_IN_WSL", 1)),
    ]
}

/// No device has its card's ordinal, so mistaking one for the other shows.
fn shuffled() -> Rig {
    Rig::new(cuda().devices(&[2, 0, 1]))
}

/// Runs `work` with no grants, and where there are paths, with some and after one is withdrawn.
fn under_each_grant(topology: &str, rig: &Rig, work: impl Fn(usize)) {
    work(0);
    if topology == "paths" {
        [(0, 1), (2, 1), (0, 2)].iter().for_each(|&(from, to)| rig.gpu.enable_peer_access(from, to).unwrap());
        work(1);
        rig.gpu.disable_peer_access(0, 1).unwrap();
        work(2);
    }
}

#[test]
fn either_end_copies_between_any_two_cards() {
    on_each(topologies, |topology| {
        let rig = shuffled();
        under_each_grant(topology, &rig, |round| {
            for (by, from, to) in
                (0..9).map(|at| (at / 3, at % 3)).flat_map(|(from, to)| [from, to].map(|by| (by, from, to)))
            {
                let sent = values(round + by, 5000);
                let source = rig.put(&format!("from{from}"), from, &[5000], &sent);
                let target = rig.put(&format!("to{to}"), to, &[5000], &[0.; 5000]);
                rig.lease(by).copy(&source, &target).unwrap();
                assert!(rig.get(&format!("to{to}")) == sent, "{by} copying from {from} to {to}");
            }
        });
    });
}

#[test]
fn a_product_and_tasks_spread_over_three_cards() {
    const N: usize = 96;
    on_each(topologies, |topology| {
        let rig = shuffled();
        let coordinator = rig.gpu.coordinator().unwrap();
        under_each_grant(topology, &rig, |round| {
            let (a, b, shape) = (values(round, N * N), values(5, N * N), [N as u64; 2]);
            let entry = |at: usize| (0..N).map(|k| a[at / N * N + k] * b[k * N + at % N]).sum();
            let expected: Vec<f32> = (0..N * N).map(entry).collect();
            let [x, y, z] =
                [("a", 0, &a), ("b", 1, &b), ("c", 2, &a)].map(|it| rig.put(it.0, it.1, &shape, it.2));
            coordinator.distributed_matrix_multiply_buffers(&x, &y, &z).unwrap();
            assert!(rig.get("c") == expected);
            assert!(
                coordinator.distributed_matrix_multiply(&a, &b, shape[0], shape[0], shape[0]).unwrap()
                    == expected
            );

            let tasks = [x, y, z].map(|buffer| {
                let device = buffer.device();
                coordinator
                    .submit_task(Task::new(move |ctx| ctx.zero(&buffer)).prefer_device(device))
                    .unwrap()
            });
            tasks.into_iter().for_each(|task| task.wait().value.unwrap());
            assert!(["a", "b", "c"].iter().all(|name| rig.get(name) == [0.; N * N]));
        });
    });
}

/// Buffers this small go to and from pinned memory in one launch of a kernel.
#[test]
fn small_buffers_on_three_cards_come_back_from_every_kind_of_save() {
    on_each(topologies, |_| {
        let each = || (0..15).map(|at| (format!("layer{at}"), at % 3, values(at, 101 + at)));
        let expect = |rig: &Rig, prefix: &str| {
            each().for_each(|(name, _, values)| assert_eq!(rig.get(&format!("{prefix}{name}")), values));
        };
        let rig = shuffled();
        each().for_each(|(name, device, values)| _ = rig.put(&name, device, &[values.len() as u64], &values));
        let pinned = CheckpointOptions::new().device_snapshot_limit(0);
        let through = pinned.clone().pinned_snapshot_limit(0);
        for (folder, options) in
            [("device", CheckpointOptions::new()), ("pinned", pinned), ("through", through)]
        {
            rig.gpu.checkpoint_with(folder, &options).unwrap();
        }
        rig.gpu.export("model.safetensors").unwrap();
        rig.gpu.suspend(SuspendLevel::Memory).and_then(|()| rig.gpu.resume()).unwrap();
        expect(&rig, "");
        drop(rig);

        let rig = shuffled();
        for folder in ["device", "pinned", "through"] {
            let moved = RestoreOptions::new().map_device(0, 1).map_device(2, 0);
            rig.gpu.scope(folder).unwrap().restore_with(folder, &moved).unwrap();
            expect(&rig, &format!("{folder}/"));
        }
        rig.gpu.scope("file").unwrap().load("model.safetensors", 2).unwrap();
        expect(&rig, "file/");
    });
}

#[test]
fn the_two_peer_access_queries_follow_their_own_grants() {
    on_each(topologies, |topology| {
        let rig = shuffled();
        let ask = |from, to| {
            (rig.gpu.peer_access(from, to).unwrap(), rig.gpu.context_peer_access(from, to).unwrap())
        };
        if topology != "paths" {
            assert_eq!(ask(0, 1), (Unsupported, Unsupported));
            return assert_fails(rig.gpu.enable_peer_access(0, 1), NoPath, "no path");
        }
        assert_eq!(ask(0, 1), (Disabled, Disabled));
        let is_open = |ordinal| {
            let (mut flags, mut active) = (0u32, 0i32);
            call("cuDevicePrimaryCtxGetState", &[ordinal, &raw mut flags as u64, &raw mut active as u64]);
            active != 0
        };
        assert_eq!([0, 1, 2].map(is_open), [false; 3]);

        (0..3).for_each(|device| rig.multiply(device).unwrap());
        rig.gpu.enable_peer_access(0, 1).unwrap();
        // Another library lets device 1, which is card 0, reach device 2, which is card 1.
        let (peer, own) = (enter(1), enter(0));
        assert_eq!(call("cuCtxEnablePeerAccess", &[peer]), 0);
        assert_eq!([ask(0, 1), ask(1, 0)], [(Enabled, Disabled), (Disabled, Disabled)]);
        assert_eq!([ask(1, 2), ask(2, 1)], [(Disabled, Enabled), (Disabled, Disabled)]);
        assert_eq!(make("cuCtxGetCurrent", &[]), own);
    });
}
