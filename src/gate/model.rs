//! Explores the interleavings of cuts, calls and leases with shuttle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use shuttle::thread;

use super::{Caller, Embedder, Gate, Holding, LeaseSource, Reach, Touch};
use crate::backend::{self, Backend, Selection};
use crate::sync::{Mutex, Signal, model};

struct Quiet;
impl Embedder for Quiet {}

/// A pool with no limit, and what is going on in the scopes `a/` and `b/`.
struct World {
    gate: Arc<Gate>,
    leases: Mutex<Vec<Holding>>,
    admissions: Signal,
    working: [AtomicUsize; 2],
    held: [AtomicBool; 2],
}

const SCOPES: [&str; 2] = ["a/", "b/"];

impl LeaseSource for World {
    fn open_leases(&self, into: &mut Vec<Holding>) {
        into.extend(self.leases.lock().iter().cloned());
    }

    fn gate_changed(&self) {
        self.admissions.raise();
    }
}

impl World {
    fn reached(prefix: &str) -> impl Iterator<Item = usize> {
        (0..2).filter(move |&at| SCOPES[at].starts_with(prefix))
    }

    fn work(&self, prefix: &str) {
        for at in World::reached(prefix) {
            self.working[at].fetch_add(1, SeqCst);
            assert!(!self.held[at].load(SeqCst), "work began under a cut");
        }
        model::switch();
        World::reached(prefix).for_each(|at| _ = self.working[at].fetch_sub(1, SeqCst));
    }

    fn call(&self, prefix: &str) {
        let _pass = self.gate.enter(0, Touch::under([prefix.into()])).unwrap();
        self.work(prefix);
    }

    fn lease(&self, prefix: &str, body: impl FnOnce()) {
        let (owner, touch) = (Caller::current().id, Touch::under([prefix.into()]));
        loop {
            let (seen, admission) = (self.admissions.seen(), self.gate.admission().unwrap());
            let mut leases = self.leases.lock();
            if admission.admits(&[owner], &touch) {
                let (callers, touch, age) = ([owner, 0], touch.clone(), Duration::ZERO);
                leases.push(Holding {
                    owner,
                    name: None,
                    callers,
                    touch,
                    holds_room: false,
                    device: 0,
                    bound: false,
                    age,
                });
                break;
            }
            drop(leases);
            self.admissions.wait(seen, Duration::MAX);
        }
        self.work(prefix);
        body();
        self.work(prefix);
        self.leases.lock().retain(|lease| lease.owner != owner);
        self.gate.made_progress(&touch);
    }

    fn cut(&self, prefix: &str, body: impl FnOnce()) {
        let _paused = self.gate.pause_holder();
        let _cut = self.gate.cut(Reach::Scope(prefix.into()), Duration::MAX, None, &|| Ok(())).unwrap();
        for at in World::reached(prefix) {
            assert!(!self.held[at].swap(true, SeqCst), "two cuts hold one scope");
            assert_eq!(self.working[at].load(SeqCst), 0, "a cut began in the middle of work");
        }
        body();
        model::switch();
        World::reached(prefix).for_each(|at| self.held[at].store(false, SeqCst));
    }
}

fn explore(runs: usize, threads: &'static [fn(&World)]) {
    let driver = backend::open(&Selection { backend: Backend::Host, ..Selection::default() }).unwrap();
    let world = move || {
        let (gate, (leases, admissions, working, held)) =
            (Gate::new(driver.clone(), Arc::new(Quiet)), Default::default());
        let world = Arc::new(World { gate, leases, admissions, working, held });
        world.gate.add_lease_source(Arc::downgrade(&world) as _);
        world
    };
    let scenario = move |world: &Arc<World>| {
        let spawn = |(id, &body): (u64, &fn(&World))| {
            let world = world.clone();
            thread::spawn(move || Caller { id, embedded: false }.run(|| body(&world)))
        };
        (1..)
            .zip(threads)
            .map(spawn)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    };
    model::explore(runs, world, scenario, |world| assert!(world.gate.is_open()));
}

#[test]
fn no_call_or_lease_overlaps_a_cut_of_its_scope() {
    explore(
        400,
        &[
            |it| it.cut("a/", || ()),
            |it| it.cut("", || ()),
            |it| it.call("a/"),
            |it| it.lease("a/", || it.call("a/")),
            |it| it.call("b/"),
        ],
    );
}

#[test]
fn a_cut_waits_for_a_long_call() {
    fn long_call(world: &World) {
        let _pass = world.gate.enter(0, Touch::under(["a/".into()])).unwrap();
        // More steps than a whole cut takes, or no random schedule would fit one in.
        (0..200).for_each(|_| world.work("a/"));
    }
    explore(50, &[long_call, |it| it.cut("a/", || ())]);
}

#[test]
fn holders_that_each_ask_for_a_cut_neither_deadlock_nor_work_under_the_others() {
    explore(400, &[|it| it.lease("", || it.cut("a/", || ())), |it| it.lease("", || it.cut("b/", || ()))]);
}

#[test]
fn cuts_of_unrelated_scopes_are_held_at_once() {
    fn meet(world: &World, own: usize) {
        world.cut(SCOPES[own], || {
            world.working[own].fetch_add(1, SeqCst);
            while world.working[1 - own].load(SeqCst) == 0 {
                model::switch();
            }
        });
    }
    explore(50, &[|it| meet(it, 0), |it| meet(it, 1)]);
}
