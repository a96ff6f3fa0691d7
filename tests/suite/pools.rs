//! Both kinds of pool, their owners and their waiters. Pools make no driver call, so the host is enough.

use std::collections::HashSet;
use std::pin::pin;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

use ctxpool::testing::Faults;
use ctxpool::{
    Acquire, AcquireOptions, Affinity, Backend, DType, ErrorKind, Lease, Owner, Pool, PoolOptions, Result,
    Runtime,
};

fn host(devices: usize) -> Runtime {
    Runtime::builder().backend(Backend::Host).host_devices(devices).memory_limit(1000 * 256).open().unwrap()
}

fn stranger(pool: &Pool) -> Lease {
    pool.acquire(&Owner::new("stranger")).unwrap()
}

fn ready(future: &mut Acquire) -> Option<Result<Lease>> {
    match pin!(future).poll(&mut task::Context::from_waker(Waker::noop())) {
        Poll::Ready(lease) => Some(lease),
        Poll::Pending => None,
    }
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_limited_pool_grows_by_steps_then_times_out_naming_its_holders() {
    let gpu = host(1);
    let pool = gpu.pool(PoolOptions::limited(1, 4).growth(2).name("main")).unwrap();
    let hold = |name: &str| (pool.acquire(&Owner::new(name)).unwrap(), pool.stats().total);
    let (leases, totals): (Vec<_>, Vec<_>) = ["a", "b", "c", "d"].into_iter().map(hold).unzip();
    assert_eq!(totals, [1, 3, 3, 4]);
    assert_eq!(leases.iter().map(|lease| lease.stream_handle().unwrap()).collect::<HashSet<_>>().len(), 4);

    let error = pool
        .acquire_with(&Owner::new("e"), &AcquireOptions::new().timeout(Duration::from_millis(5)))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PoolTimeout);
    for part in ["pool \"main\"", "total=4, active=4, idle=0, waiting=0", "\"c\" on device 0 for"] {
        assert!(error.to_string().contains(part), "{error}");
    }
}

#[test]
fn a_basic_pool_shares_at_its_cap_and_never_waits() {
    let gpu = host(1);
    let pool = gpu.pool(PoolOptions::basic(3).timeout(Duration::ZERO)).unwrap();
    assert_eq!(pool.stats().total, 0);
    let leases: Vec<Lease> = (0..60).map(|_| stranger(&pool)).collect();
    let streams =
        |leases: &[Lease]| leases.iter().map(|lease| lease.stream_handle().unwrap()).collect::<HashSet<_>>();
    assert_eq!(streams(&leases[..3]).len(), 3);
    assert_eq!(streams(&leases[3..]), streams(&leases[..3]));
    drop(leases);
    assert_eq!((pool.stats().total, pool.stats().idle), (3, 3));
}

#[test]
fn an_owner_gets_its_own_context_again_ahead_of_the_queue() {
    let gpu = host(1);
    let (pool, task) = (gpu.limited_pool(1, 1).unwrap(), Owner::new("task"));
    let outer = pool.acquire(&task).unwrap();
    let mut waiter = pool.acquire_async(&AcquireOptions::new());
    let reserving = AcquireOptions::new().reserve_bytes(1);
    let inner = std::thread::scope(|scope| {
        scope.spawn(|| pool.acquire_with(&task, &reserving).unwrap()).join().unwrap()
    });
    assert_eq!(inner.stream_handle().unwrap(), outer.stream_handle().unwrap());
    drop(outer);
    assert!(ready(&mut waiter).is_none());
    drop(inner);
    ready(&mut waiter).unwrap().unwrap();
}

#[test]
fn waiters_are_served_in_order_and_a_returning_owner_does_not_jump_the_queue() {
    let gpu = host(1);
    let (pool, first) = (gpu.limited_pool(1, 1).unwrap(), Owner::new("first"));
    let mut lease = pool.acquire(&first).unwrap();
    let mut queue: Vec<Acquire> = (0..6).map(|_| pool.acquire_async(&AcquireOptions::new())).collect();
    drop(queue.remove(2));
    while !queue.is_empty() {
        drop(lease);
        assert!(pool.try_acquire(&first, &AcquireOptions::new()).unwrap().is_none());
        lease = ready(&mut queue.remove(0)).expect("the oldest is next").unwrap();
        assert!(queue.iter_mut().all(|later| ready(later).is_none()));
    }
}

#[test]
fn a_future_times_out_with_nobody_waiting_on_it() {
    let gpu = host(1);
    let pool = gpu.limited_pool(1, 1).unwrap();
    let _held = stranger(&pool);
    let mut future = pool.acquire_async(&AcquireOptions::new().timeout(Duration::from_millis(1)));
    eventually(|| {
        ready(&mut future).is_some_and(|lease| lease.unwrap_err().kind() == ErrorKind::PoolTimeout)
    });
}

#[test]
fn reservations_wait_until_they_fit_across_pools_and_beside_resident_buffers() {
    let gpu = host(1);
    let (one, two) = (gpu.limited_pool(4, 4).unwrap(), gpu.basic_pool(4).unwrap());
    let reserve = |blocks: u64| AcquireOptions::new().reserve_bytes(blocks * 256);
    assert_eq!(
        one.acquire_with(&Owner::new("greedy"), &reserve(1001)).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );

    let weights = gpu.allocate("weights", 0, DType::U8, &[400 * 256]).unwrap();
    let first = one.acquire_with(&Owner::new("first"), &reserve(400)).unwrap();
    let spent = gpu.device(0).unwrap().allocate(DType::U8, &[400 * 256]).unwrap();
    drop(
        one.try_acquire(&Owner::new("small"), &reserve(200)).unwrap().expect("spending is not counted twice"),
    );
    let mut second = two.acquire_async(&reserve(400));
    assert!(ready(&mut second).is_none());
    drop((stranger(&two), spent, first));
    let _second = ready(&mut second).unwrap().unwrap();

    let mut third = one.acquire_async(&reserve(600));
    assert!(ready(&mut third).is_none());
    weights.close();
    eventually(|| ready(&mut third).is_some_and(|lease| lease.is_ok()));
}

#[test]
fn a_binding_ends_with_its_thread_and_a_lease_does_not() {
    let gpu = host(1);
    let pool = gpu.limited_pool(2, 2).unwrap();
    let (bound, lease) = std::thread::scope(|scope| {
        let bound = scope.spawn(|| pool.current(&Owner::this_thread()).unwrap()).join().unwrap();
        (bound, scope.spawn(|| pool.acquire(&Owner::this_thread()).unwrap()).join().unwrap())
    });
    assert_eq!((pool.stats().active, pool.stats().reclaimed), (1, 1));
    assert_eq!(bound.synchronize().unwrap_err().kind(), ErrorKind::InvalidState);
    lease.synchronize().unwrap();
}

#[test]
fn affinity_spreads_owners_and_keeps_them() {
    let gpu = host(3);
    let device = |pool: &Pool, owner: &Owner| pool.acquire(owner).unwrap().device().index();
    let owners = [(); 4].map(|()| Owner::new("worker"));
    let in_turn = gpu.limited_pool(2, 2).unwrap();
    for _ in 0..2 {
        assert_eq!(owners.each_ref().map(|owner| device(&in_turn, owner)), [0, 1, 2, 0]);
    }
    in_turn.pin(&owners[0], 2).unwrap();
    assert_eq!(device(&in_turn, &owners[0]), 2);

    let least = gpu.pool(PoolOptions::limited(2, 2).affinity(Affinity::LeastLoaded)).unwrap();
    let _busy =
        [0, 2].map(|on| least.acquire_with(&Owner::new("busy"), &AcquireOptions::new().device(on)).unwrap());
    assert_eq!(owners.each_ref().map(|owner| device(&least, owner)), [1; 4]);

    let pinned = gpu.pool(PoolOptions::basic(2).affinity(Affinity::Pinned(2))).unwrap();
    assert_eq!(owners.each_ref().map(|owner| device(&pinned, owner)), [2; 4]);
}

#[test]
fn idle_contexts_lose_their_streams_and_the_pool_shrinks() {
    let faults = Faults::new();
    let gpu = Runtime::builder().backend(Backend::Host).faults(&faults).open().unwrap();
    let pool = gpu.pool(PoolOptions::limited(2, 5).idle_timeout(Duration::from_millis(30))).unwrap();
    let mut leases: Vec<Lease> = (0..5).map(|_| stranger(&pool)).collect();
    let kept = leases.iter().map(|lease| lease.stream_handle().unwrap()).collect::<Vec<_>>()[0];
    leases.truncate(1);
    eventually(|| pool.stats().total == 2 && faults.calls_to("destroy_stream") == 4);
    assert_eq!(leases[0].stream_handle().unwrap(), kept);
}

#[test]
fn closing_or_poison_wakes_waiters() {
    type End = fn(&Runtime, &Pool, &Faults);
    let ends: [(End, ErrorKind); 3] = [
        (|_, pool, _| pool.close(), ErrorKind::InvalidState),
        (|gpu, _, _| gpu.close().unwrap(), ErrorKind::InvalidState),
        (|_, _, faults| faults.poison(0), ErrorKind::Fatal),
    ];
    for (end, kind) in ends {
        let faults = Faults::new();
        let gpu = Runtime::builder().backend(Backend::Host).faults(&faults).open().unwrap();
        let pool = gpu.limited_pool(1, 1).unwrap();
        let _held = stranger(&pool);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| pool.acquire(&Owner::this_thread()).unwrap_err().kind());
            eventually(|| pool.stats().waiting == 1);
            end(&gpu, &pool, &faults);
            assert_eq!(waiter.join().unwrap(), kind);
        });
    }
}

#[test]
fn a_lease_that_names_its_scope_cannot_write_outside_it() {
    let gpu = host(1);
    let (pool, scope) = (gpu.limited_pool(1, 1).unwrap(), gpu.scope("a").unwrap());
    let [own, other] = ["a/w", "ab/w"].map(|name| gpu.allocate(name, 0, DType::U8, &[4]).unwrap());
    let lease = pool.acquire_with(&Owner::new("task"), &AcquireOptions::new().scope(&scope)).unwrap();
    lease.copy(&other, &own).unwrap();
    assert!(lease.copy(&own, &other).unwrap_err().to_string().contains("cannot write \"ab/w\""));
}

#[test]
fn priority_passes_those_who_have_not_aged_and_equals_keep_their_order() {
    let order = |ageing, priorities: &[i32]| {
        let gpu = host(1);
        let pool = gpu.pool(PoolOptions::limited(1, 1).ageing(ageing)).unwrap();
        let mut lease = stranger(&pool);
        let queue = |&priority| {
            std::thread::sleep(Duration::from_millis(2));
            Some(pool.acquire_async(&AcquireOptions::new().priority(priority)))
        };
        let (mut waiters, mut order): (Vec<_>, Vec<_>) = (priorities.iter().map(queue).collect(), Vec::new());
        while order.len() < priorities.len() {
            drop(lease);
            let served = waiters.iter_mut().enumerate().find_map(|(at, it)| Some((at, ready(it.as_mut()?)?)));
            let (at, granted) = served.unwrap();
            (waiters[at], lease) = (None, granted.unwrap());
            order.push(at);
        }
        order
    };
    assert_eq!(order(Duration::from_secs(3600), &[-8, 0, 1, 0, 8, 1]), [4, 2, 5, 1, 3, 0]);
    assert_eq!(order(Duration::from_micros(100), &[-8, 0, 8]), [0, 1, 2]);
}

#[test]
fn a_priority_or_an_ageing_out_of_range_is_refused() {
    let gpu = host(1);
    let pool = gpu.limited_pool(1, 1).unwrap();
    for priority in [9, -9, i32::MIN] {
        let refusal = pool.acquire_with(&Owner::new("me"), &AcquireOptions::new().priority(priority));
        assert!(refusal.unwrap_err().to_string().contains("from -8 to 8"));
    }
    assert!(
        gpu.pool(PoolOptions::limited(1, 1).ageing(Duration::MAX))
            .unwrap_err()
            .to_string()
            .contains("an hour")
    );
}

#[test]
fn overtaking_ends_once_the_first_waiter_has_waited_the_limit_and_never_passes_a_future() {
    for (limit, is_future) in [(Duration::from_millis(1), false), (Duration::MAX, true)] {
        let gpu = host(1);
        let pool = gpu.pool(PoolOptions::limited(1, 1).overtaking(limit)).unwrap();
        let lease = pool.acquire(&Owner::this_thread()).unwrap();
        let future = is_future.then(|| pool.acquire_async(&AcquireOptions::new()));
        std::thread::scope(|threads| {
            let waiter = threads.spawn(|| (!is_future).then(|| stranger(&pool)));
            eventually(|| pool.stats().waiting == 1);
            std::thread::sleep(Duration::from_millis(2));
            drop(lease);
            assert!(pool.try_acquire(&Owner::this_thread(), &AcquireOptions::new()).unwrap().is_none());
            assert!(waiter.join().unwrap().is_some() || ready(&mut future.unwrap()).is_some());
        });
    }
}

#[test]
fn a_running_thread_overtakes_only_where_that_is_allowed() {
    for limit in [Duration::ZERO, Duration::MAX] {
        let gpu = host(1);
        let pool = gpu.pool(PoolOptions::limited(1, 1).overtaking(limit)).unwrap();
        // The waiter may win a round, but not all of them.
        let overtook = (0..200).any(|_| {
            let lease = pool.acquire(&Owner::this_thread()).unwrap();
            std::thread::scope(|threads| {
                let waiter = threads.spawn(|| stranger(&pool));
                eventually(|| pool.stats().waiting == 1);
                drop(lease);
                let overtook =
                    pool.try_acquire(&Owner::this_thread(), &AcquireOptions::new()).unwrap().is_some();
                drop(waiter.join().unwrap());
                overtook
            })
        });
        assert_eq!(overtook, !limit.is_zero());
    }
}
