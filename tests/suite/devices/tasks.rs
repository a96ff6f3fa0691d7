//! The coordinator's tasks.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam_channel::{Sender, bounded};
use ctxpool::ErrorKind::{Cancelled, Fatal, Internal, InvalidArgument, InvalidState, Numerical};
use ctxpool::checkpoint::SuspendLevel;
use ctxpool::{
    AcquireOptions, Backend, Coordinator, DType, Error, LoadBalancing, Owner, Result, Task, TaskHandle,
};

use super::{LONG, Rig, cards, eventually, partitions};
use crate::matrices::assert_fails;

on_both! {
    a_task_reports_its_device_time_and_memory,
    dependants_see_the_work_of_tasks_on_other_devices,
    tasks_run_at_the_same_time_across_devices_and_streams,
    each_balancing_gives_its_proportions,
    a_task_submitted_under_a_lease_passes_the_cut_that_waits_for_it,
    tasks_wait_out_a_suspension,
    closing_fails_every_pending_task,
}

const STREAMS: usize = 4;

fn nothing() -> Task<()> {
    Task::new(|_| Ok(()))
}

/// A task that is running until its sender is dropped.
fn block(coordinator: &Coordinator, device: usize) -> (Sender<()>, TaskHandle<()>) {
    let ((release, released), (start, started)) = (bounded(0), bounded(1));
    let body = move |_: &_| {
        start.send(()).unwrap();
        let _ = released.recv();
        Ok(())
    };
    let handle = coordinator.submit_task(Task::new(body).prefer_device(device)).unwrap();
    started.recv_timeout(LONG).unwrap();
    (release, handle)
}

fn a_task_reports_its_device_time_and_memory(backend: Backend) {
    let rig = Rig::new(partitions(backend));
    let buffer = rig.gpu.device(1).unwrap().allocate(DType::F32, &[1024, 1024]).unwrap();
    let task = Task::new(move |ctx| {
        ctx.zero(&buffer.slice(0, 512)?)?;
        ctx.zero(&buffer.slice(256, 512)?).map(|()| "done")
    });
    let handle = rig.submit_task(task.prefer_device(1)).unwrap();
    let (id, result) = (handle.id(), handle.wait());
    assert_eq!((result.id, result.device, result.memory_bytes), (id, Some(1), 3 << 20));
    assert!(result.device_time > Duration::ZERO && result.value.unwrap() == "done");
    let stats = &rig.device_stats()[1];
    assert_eq!((stats.compute_units, stats.running_tasks, stats.completed_tasks), (100, 0, 1));
    assert!(
        stats.utilization > 0.0 && stats.tasks_per_second > 0.0 && rig.device_stats()[0].utilization == 0.0
    );
}

fn dependants_see_the_work_of_tasks_on_other_devices(backend: Backend) {
    let rig = Rig::new(partitions(backend));
    let buffers: Vec<_> = (0..20).map(|at| rig.put(at % 2, &[4096], &[at as f32 + 1.0; 4096])).collect();
    let tasks = (1..buffers.len()).rev().map(|at| {
        let (from, to) = (buffers[at - 1].clone(), buffers[at].clone());
        let task = Task::new(move |ctx| ctx.copy(&from, &to)).named(at.to_string()).prefer_device(at % 2);
        if at > 1 { task.after_named((at - 1).to_string()) } else { task }
    });
    rig.execute_all(tasks).unwrap().into_iter().for_each(|result| result.value.unwrap());
    assert_eq!(rig.get(&buffers[19]), [1.0; 4096]);
}

fn tasks_run_at_the_same_time_across_devices_and_streams(backend: Backend) {
    let (rig, arrived) = (Rig::new(partitions(backend)), Arc::new(AtomicUsize::new(0)));
    let tasks = (0..2 * STREAMS).map(|_| {
        let arrived = arrived.clone();
        Task::new(move |ctx| {
            arrived.fetch_add(1, SeqCst);
            eventually("all run at once", || arrived.load(SeqCst) == 2 * STREAMS);
            ctx.stream_handle()
        })
    });
    let streams = rig.execute_all(tasks).unwrap().into_iter().map(|result| result.value.unwrap());
    assert_eq!(streams.collect::<std::collections::HashSet<_>>().len(), 2 * STREAMS);
}

fn each_balancing_gives_its_proportions(backend: Backend) {
    use LoadBalancing::{BandwidthWeighted, ComputeWeighted, Custom, Equal};
    let rig = Rig::new(partitions(backend));
    for (balancing, first) in [
        (Equal, 66),
        (ComputeWeighted, 32),
        (BandwidthWeighted, 32),
        (Custom(vec![3.0, 1.0]), 99),
        (Custom(vec![0.0, 1.0]), 0),
    ] {
        rig.set_load_balancing(balancing.clone()).unwrap();
        let results = rig.execute_all((0..132).map(|_| nothing())).unwrap();
        assert_eq!(results.iter().filter(|result| result.device == Some(0)).count(), first, "{balancing:?}");
    }
    assert_fails(rig.set_load_balancing(Custom(vec![1.0])), InvalidArgument, "1 weights for 2 devices");
}

fn a_task_submitted_under_a_lease_passes_the_cut_that_waits_for_it(backend: Backend) {
    let (rig, directory) = (Rig::new(partitions(backend)), tempfile::tempdir().unwrap());
    let buffer = rig.gpu.allocate("step", 0, DType::F32, &[1]).unwrap();
    let set = |value: f32| {
        let buffer = buffer.clone();
        Task::new(move |ctx| ctx.upload(&buffer, &[value])).prefer_device(0)
    };
    let lease = rig.lease(0);
    std::thread::scope(|scope| {
        let saving = scope.spawn(|| rig.gpu.checkpoint(directory.path()));
        let strangers = scope.spawn(|| {
            let attempt = || rig.pool.try_acquire(&Owner::this_thread(), &AcquireOptions::new()).unwrap();
            eventually("the cut begins", || attempt().is_none());
            rig.submit_all((0..3 * STREAMS).map(|_| set(2.0).priority(9))).unwrap()
        });
        let strangers = strangers.join().unwrap();
        rig.submit_task(set(1.0)).unwrap().wait().value.unwrap();
        assert!(!strangers.iter().any(TaskHandle::is_done));
        drop(lease);
        saving.join().unwrap().unwrap();
        strangers.into_iter().for_each(|handle| handle.wait().value.unwrap());
    });
    assert_eq!(rig.get(&buffer), [2.0]);
    rig.gpu.restore(directory.path()).unwrap();
    assert_eq!(rig.get(&buffer), [1.0]);
}

fn tasks_wait_out_a_suspension(backend: Backend) {
    let rig = Rig::new(partitions(backend));
    let buffer = rig.put(0, &[2], &[1.0, 2.0]);
    rig.gpu.suspend(SuspendLevel::Memory).unwrap();
    let handle =
        rig.submit_task(Task::new(move |ctx| ctx.blas().dot(&buffer, &buffer)).prefer_device(0)).unwrap();
    std::thread::sleep(Duration::from_millis(60));
    assert!(!handle.is_done());
    rig.gpu.resume().unwrap();
    assert_eq!(handle.wait().value.unwrap(), 5.0);
}

fn closing_fails_every_pending_task(backend: Backend) {
    let rig = Rig::new(partitions(backend));
    let (_release, running) = block(&rig, 0);
    let waiting = rig.submit_task(nothing().after(&running)).unwrap();
    rig.gpu.close().unwrap();
    assert_fails(running.wait().value, InvalidState, "closed");
    assert_fails(waiting.wait().value, InvalidState, "closed");
    assert_fails(rig.submit_task(nothing()), InvalidState, "closed");
}

#[test]
fn the_highest_priority_starts_first_and_equals_go_in_order() {
    let (rig, order) = (Rig::new(cards(1)), Arc::new(Mutex::new(Vec::new())));
    let mut blockers: Vec<_> = (0..STREAMS).map(|_| block(&rig, 0)).collect();
    let handles = [(0, 'a'), (5, 'b'), (-1, 'c'), (5, 'd')].map(|(priority, name)| {
        let order = order.clone();
        let note = move |_: &_| {
            order.lock().unwrap().push(name);
            Ok(())
        };
        rig.submit_task(Task::new(note).priority(priority)).unwrap()
    });
    blockers.pop();
    handles.into_iter().for_each(|handle| handle.wait().value.unwrap());
    assert_eq!(*order.lock().unwrap(), ['b', 'd', 'a', 'c']);
}

#[test]
fn an_idle_device_takes_what_a_full_one_cannot() {
    let rig = Rig::new(cards(2));
    let _blockers: Vec<_> = (0..STREAMS).map(|_| block(&rig, 0)).collect();
    assert!(
        rig.execute_all((0..50).map(|_| nothing())).unwrap().iter().all(|result| result.device == Some(1))
    );
}

#[test]
fn a_failure_fails_a_long_chain_of_dependants_and_nothing_else() {
    let rig = Rig::new(cards(2));
    let (release, gate) = block(&rig, 0);
    let bad = Task::<()>::new(|_| Err(Error::new(Numerical, "it diverged")));
    let bad = rig.submit_task(bad.after(&gate)).unwrap();
    let mut last = rig.submit_task(nothing().after(&bad)).unwrap();
    for _ in 0..20_000 {
        last = rig.submit_task(nothing().after(&last).after(&gate)).unwrap();
    }
    let bystander = rig.submit_task(nothing().after(&gate)).unwrap();
    drop(release);
    let (blame, result) = (format!("task {}, which failed: it diverged", bad.id()), last.wait());
    assert_eq!(result.device, None);
    assert_fails(result.value, Cancelled, &blame);
    bystander.wait().value.unwrap();
    assert_fails(rig.submit_task(nothing().after(&bad)).unwrap().wait().value, Cancelled, &blame);
    rig.submit_task(nothing().after(&gate)).unwrap().wait().value.unwrap();
    assert_eq!(rig.device_stats().iter().map(|stats| stats.failed_tasks).sum::<u64>(), 1);
}

#[test]
fn a_panic_or_a_cancellation_fails_only_its_task_and_the_dependants() {
    let rig = Rig::new(cards(1));
    assert_fails(
        rig.submit_task(Task::<()>::new(|_| panic!("oops"))).unwrap().wait().value,
        Internal,
        "oops",
    );
    let (release, gate) = block(&rig, 0);
    let unwanted = rig.submit_task(Task::<()>::new(|_| panic!("it ran")).after(&gate)).unwrap();
    let dependant = rig.submit_task(nothing().after(&unwanted)).unwrap();
    assert!(unwanted.cancel() && !gate.cancel());
    drop(release);
    assert_fails(dependant.wait().value, Cancelled, "was cancelled");
    gate.wait().value.unwrap();
}

#[test]
fn a_bad_batch_is_refused_before_any_of_it_runs() {
    let (rig, other) = (Rig::new(cards(1)), Rig::new(cards(1)));
    let link = |name, after| nothing().named(name).after_named(after);
    let refused = |tasks: Vec<Task<()>>, words| assert_fails(rig.execute_all(tasks), InvalidArgument, words);
    refused(vec![nothing(), link("x", "a"), link("a", "b"), link("b", "a")], r#""a" after "b" after "a""#);
    refused(vec![link("a", "a")], "cycle");
    refused(vec![nothing(), link("a", "typo")], r#"unknown dependency "typo""#);
    refused(vec![nothing().named("a"), nothing().named("a")], "two tasks");
    refused(vec![nothing(), nothing().prefer_device(1)], "no device 1");
    refused(vec![nothing(), nothing().after(&other.submit_task(nothing()).unwrap())], "another runtime");
    rig.submit_task(nothing()).unwrap().wait().value.unwrap();
    assert_eq!(rig.device_stats()[0].completed_tasks, 1);
}

#[test]
fn tasks_that_wait_for_their_own_tasks_neither_deadlock_nor_pile_up() {
    fn leaves(coordinator: Coordinator, depth: u32, most: Arc<AtomicU64>) -> Task<u64> {
        Task::new(move |_| {
            most.fetch_max(coordinator.device_stats()[0].running_tasks as u64, SeqCst);
            if depth == 0 {
                return Ok(1);
            }
            let children = (0..2).map(|_| leaves(coordinator.clone(), depth - 1, most.clone()));
            coordinator.execute_all(children)?.into_iter().map(|result| result.value).sum::<Result<u64>>()
        })
    }
    let (rig, most) = (Rig::new(cards(1)), Arc::new(AtomicU64::new(0)));
    let results = rig.execute_all((0..16).map(|_| leaves(rig.coordinator.clone(), 6, most.clone()))).unwrap();
    assert!(results.into_iter().all(|result| result.value.unwrap() == 64));
    assert!(most.load(SeqCst) < 200, "{most:?} tasks were running at once");
}

#[test]
fn a_child_may_depend_on_a_task_that_is_queued_behind_its_parent() {
    let rig = Rig::new(cards(1));
    let (release, gate) = block(&rig, 0);
    let queued = Arc::new(rig.submit_task(nothing().priority(-1).after(&gate)).unwrap());
    let parents = (0..STREAMS).map(|_| {
        let (coordinator, queued) = (rig.coordinator.clone(), queued.clone());
        Task::new(move |_| coordinator.submit_task(nothing().after(&queued))?.wait().value).after(&gate)
    });
    let parents = rig.submit_all(parents).unwrap();
    drop(release);
    eventually("the parents finish", || parents.iter().all(TaskHandle::is_done));
}

#[test]
fn a_poisoned_device_gets_no_more_work() {
    let rig = Rig::new(cards(2));
    rig.set_load_balancing(LoadBalancing::Equal).unwrap();
    let _blockers: Vec<_> = (0..STREAMS).map(|_| block(&rig, 0)).collect();
    let mut handles = rig.submit_all((0..10).map(|_| nothing().prefer_device(0))).unwrap();
    rig.faults.poison(0);
    handles.extend(rig.submit_all((0..10).map(|_| nothing())).unwrap());
    assert!(
        handles
            .into_iter()
            .map(TaskHandle::wait)
            .all(|result| result.device == Some(1) && result.value.is_ok())
    );
    assert!(rig.device_stats()[0].poisoned);
    rig.faults.poison(1);
    assert_fails(rig.submit_task(nothing()).unwrap().wait().value, Fatal, "poisoned");
}

#[test]
fn a_finished_task_keeps_nothing_and_one_that_is_empty_calls_no_driver() {
    let (rig, witness) = (Rig::new(cards(1)), Arc::new(()));
    let held = witness.clone();
    let first = rig.submit_task(Task::new(move |_| Ok(held))).unwrap();
    let second = rig.submit_task(nothing().after(&first)).unwrap();
    drop(first);
    eventually("the result is dropped", || second.is_done() && Arc::strong_count(&witness) == 1);
    assert_eq!(rig.faults.calls(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_launch_is_a_task_on_the_device_of_its_buffers() {
    let rig = Rig::new(partitions(Backend::Cuda));
    let source = r#"extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }"#;
    let kernel = rig.gpu.load_kernel("twice", ctxpool::KernelSource::Cuda(source.into())).unwrap();
    let buffer = rig.put(1, &[2], &[1.0, 2.0]);
    let launch = crate::kernels::launch(&kernel, [1; 3], [2, 1, 1]).writes(&buffer);
    let results = rig.execute_all((0..3).map(|_| Task::launch(launch.clone()))).unwrap();
    assert!(results.iter().all(|result| result.device == Some(1) && result.value.is_ok()), "{results:?}");
    assert_eq!(rig.get(&buffer), [8.0, 16.0]);
}
