//! Explores the interleavings of releases, waiters and timeouts with shuttle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::time::Duration;

use shuttle::thread;

use super::{Attempt, Pool, PoolInner, PoolOptions, Pools, Request, Ticket, Token};
use crate::backend::{self, Backend, Selection};
use crate::error::ErrorKind;
use crate::gate::{Embedder, Gate};
use crate::memory::{Limits, Memory};

struct Quiet;
impl Embedder for Quiet {}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// Runs a scenario on pools of one context, with strict order and with overtaking.
fn explore(scenario: impl Fn(&Arc<PoolInner>) + Clone + Send + Sync + 'static) {
    [Duration::ZERO, Duration::MAX]
        .into_iter()
        .for_each(|overtaking| explore_on(1, overtaking, scenario.clone()));
}

/// Each time on a new pool. Nothing ticks, so a lost wake-up stays lost.
fn explore_on(size: usize, overtaking: Duration, scenario: impl Fn(&Arc<PoolInner>) + Send + Sync + 'static) {
    let driver = backend::open(&Selection { backend: Backend::Host, ..Selection::default() }).unwrap();
    let gate = Gate::new(driver.clone(), Arc::new(Quiet));
    let pools = Pools::new(gate.clone(), Memory::new(driver, gate, Limits::default()).devices);
    let is_at_rest = move |pool: &Pool| {
        let stats = pool.stats();
        assert_eq!((stats.total, stats.idle, stats.waiting), (size, size, 0));
    };
    let pool = move || pools.create(PoolOptions::limited(size, size).overtaking(overtaking)).unwrap();
    crate::sync::model::explore(1500, pool, move |pool| scenario(pool.inner()), is_at_rest);
}

fn ask(inner: &PoolInner, owner: u64) -> (Attempt, Arc<Flag>) {
    let flag = Arc::<Flag>::default();
    (inner.begin(Request::lease(owner, owner, 0), Duration::MAX, Waker::from(flag.clone())).unwrap(), flag)
}

fn wait(inner: &PoolInner, owner: u64) -> Token {
    match ask(inner, owner) {
        (Attempt::Granted(token), _) => token,
        (Attempt::Queued(ticket), flag) => collect(inner, ticket, &flag),
    }
}

fn collect(inner: &PoolInner, ticket: Ticket, flag: &Flag) -> Token {
    loop {
        while !flag.0.swap(false, SeqCst) {
            thread::yield_now();
        }
        match inner.poll(ticket, None) {
            Some(answer) => return answer.unwrap(),
            None => assert!(inner.allows_overtaking(), "woken with no answer"),
        }
    }
}

fn use_alone(inner: &PoolInner, token: Token, holders: &AtomicUsize) {
    assert_eq!(holders.fetch_add(1, SeqCst), 0, "one context has two holders");
    thread::yield_now();
    holders.fetch_sub(1, SeqCst);
    assert!(inner.release(token));
}

#[test]
fn a_release_that_races_a_timeout_reaches_that_waiter_or_the_next() {
    let outcomes = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let seen = outcomes.clone();
    explore(move |inner| {
        let (first, holders) = (wait(inner, 1), Arc::new(AtomicUsize::new(0)));
        let (Attempt::Queued(ticket), _) = ask(inner, 2) else { panic!("the only context is taken") };
        let patient = {
            let (inner, holders) = (inner.clone(), holders.clone());
            thread::spawn(move || use_alone(&inner, wait(&inner, 3), &holders))
        };
        let releaser = {
            let (inner, holders) = (inner.clone(), holders.clone());
            thread::spawn(move || use_alone(&inner, first, &holders))
        };
        (0..shuttle::rand::Rng::gen_range(&mut shuttle::rand::thread_rng(), 0..8))
            .for_each(|_| thread::yield_now());
        // It may have been nudged, and looks once.
        match inner.poll(ticket, None).map_or_else(|| inner.withdraw(ticket), Ok) {
            Ok(answer) => {
                seen[0].fetch_add(1, SeqCst);
                use_alone(inner, answer.unwrap(), &holders);
            }
            Err(_) => drop(seen[1].fetch_add(1, SeqCst)),
        }
        patient.join().unwrap();
        releaser.join().unwrap();
    });
    assert!(outcomes.iter().all(|count| count.load(SeqCst) > 0), "one side always won: {outcomes:?}");
}

#[test]
fn no_waiter_misses_a_release() {
    explore(|inner| {
        let holders = Arc::new(AtomicUsize::new(0));
        let spawn = |owner| {
            let (inner, holders) = (inner.clone(), holders.clone());
            thread::spawn(move || (0..2).for_each(|_| use_alone(&inner, wait(&inner, owner), &holders)))
        };
        // Owners 1 and 257 share a stripe.
        [1, 2, 257].map(spawn).into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_cancelled_wait_gives_back_what_it_was_handed() {
    explore(|inner| {
        let first = wait(inner, 1);
        let (Attempt::Queued(ticket), _) = ask(inner, 2) else { panic!("the only context is taken") };
        let other = inner.clone();
        let releaser = thread::spawn(move || assert!(other.release(first)));
        inner.cancel(ticket);
        releaser.join().unwrap();
        assert_eq!(inner.give_up(ticket).unwrap_err().kind(), ErrorKind::InvalidState);
    });
}

#[test]
fn two_releases_reach_two_waiters_that_each_keep_their_context() {
    for overtaking in [Duration::ZERO, Duration::MAX] {
        explore_on(2, overtaking, |inner| {
            let held = [1, 2].map(|owner| wait(inner, owner));
            let waiters = [3, 4].map(|owner| {
                let inner = inner.clone();
                thread::spawn(move || wait(&inner, owner))
            });
            let releasers = held.map(|token| {
                let inner = inner.clone();
                thread::spawn(move || assert!(inner.release(token)))
            });
            releasers.into_iter().for_each(|thread| thread.join().unwrap());
            let [first, second] = waiters.map(|thread| thread.join().unwrap());
            assert_ne!(first.slot(), second.slot());
            assert!(inner.release(first) && inner.release(second));
        });
    }
}

#[test]
fn a_waiter_of_higher_priority_that_races_a_release_strands_nobody() {
    explore(|inner| {
        let (first, holders) = (wait(inner, 1), Arc::new(AtomicUsize::new(0)));
        let waiters = [(2, -1), (3, 0), (4, 1)].map(|(owner, priority)| {
            let (inner, holders, flag) = (inner.clone(), holders.clone(), Arc::<Flag>::default());
            thread::spawn(move || {
                let request = Request { priority, ..Request::lease(owner, owner, 0) };
                let token = match inner.begin(request, Duration::MAX, Waker::from(flag.clone())).unwrap() {
                    Attempt::Granted(token) => token,
                    Attempt::Queued(ticket) => collect(&inner, ticket, &flag),
                };
                use_alone(&inner, token, &holders);
            })
        });
        use_alone(inner, first, &holders);
        waiters.into_iter().for_each(|thread| thread.join().unwrap());
    });
}
