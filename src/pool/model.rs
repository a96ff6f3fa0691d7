//! Explores the interleavings of releases, waiters and timeouts with shuttle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::time::Duration;

use shuttle::thread;

use super::{Attempt, Pool, PoolInner, PoolOptions, Pools, Request, Token};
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

/// Runs a scenario, each time on a new pool of one context. Nothing ticks, so a lost wake-up stays lost.
fn explore(scenario: impl Fn(&Arc<PoolInner>) + Send + Sync + 'static) {
    let driver = backend::open(&Selection { backend: Backend::Host, ..Selection::default() }).unwrap();
    let gate = Gate::new(driver.clone(), Arc::new(Quiet));
    let pools = Pools::new(gate.clone(), Memory::new(driver, gate, Limits::default()).devices);
    let is_at_rest = |pool: &Pool| {
        let stats = pool.stats();
        assert_eq!((stats.total, stats.idle, stats.waiting), (1, 1, 0));
    };
    let pool = move || pools.create(PoolOptions::limited(1, 1)).unwrap();
    crate::sync::model::explore(1500, pool, move |pool| scenario(pool.inner()), is_at_rest);
}

fn ask(inner: &PoolInner, owner: u64) -> (Attempt, Arc<Flag>) {
    let flag = Arc::<Flag>::default();
    (inner.begin(Request::lease(owner, owner, 0), Duration::MAX, Waker::from(flag.clone())).unwrap(), flag)
}

fn wait(inner: &PoolInner, owner: u64) -> Token {
    match ask(inner, owner) {
        (Attempt::Granted(token), _) => token,
        (Attempt::Queued(ticket), flag) => {
            while !flag.0.load(SeqCst) {
                thread::yield_now();
            }
            inner.poll(ticket, None).expect("woken with no answer").unwrap()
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
        match inner.withdraw(ticket) {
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
