//! Explores the interleavings of a region's pins, its moves and its close with shuttle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use shuttle::thread;

use super::{Phase, Region, ScopeSet};
use crate::sync::model;

/// A region whose memory is one number.
struct World {
    region: Arc<Region>,
    mapped: AtomicBool,
    on_device: AtomicU64,
    copy: AtomicU64,
    writes: AtomicU64,
}

impl World {
    fn touch(&self) {
        for _ in 0..2 {
            assert!(self.mapped.load(SeqCst), "it left from under a pin");
            model::switch();
        }
    }

    fn lease(&self) {
        let set = Arc::new(ScopeSet { regions: [self.region.clone()].into(), ..ScopeSet::default() });
        if let Ok(_lease) = set.lease(false, false, true) {
            self.touch();
            assert!(self.write(), "a lease's own call was refused");
            assert!(!self.region.status().ended, "it ended under a lease");
        }
    }

    fn write(&self) -> bool {
        let Ok(mut pins) = Region::pin_all([&self.region].into_iter()) else { return false };
        self.touch();
        self.on_device.fetch_add(1, SeqCst);
        self.writes.fetch_add(1, SeqCst);
        pins[0].note(None, true);
        true
    }

    fn read(&self) {
        if let Some(_pin) = self.region.pin_to_read() {
            self.touch();
        }
    }

    fn evict_and_wake(&self) {
        self.region.set_draining(true);
        let Some(departure) = self.region.begin_leaving(false) else {
            return self.region.set_draining(false);
        };
        if departure.dirty {
            self.copy.store(self.on_device.load(SeqCst), SeqCst);
        }
        if self.region.end_leaving(Some(0), false) {
            self.mapped.store(false, SeqCst);
            self.region.begin_arriving();
            model::switch();
            self.on_device.store(self.copy.load(SeqCst), SeqCst);
            self.mapped.store(true, SeqCst);
            self.region.end_arriving(true);
        }
    }
}

fn explore(threads: &'static [fn(&World)], check: fn(&World)) {
    let evictions = Arc::new(AtomicU64::new(0));
    let world = || {
        let (region, (on_device, copy, writes)) =
            (Region::new("a/".into(), Arc::default()), Default::default());
        Arc::new(World { region, mapped: AtomicBool::new(true), on_device, copy, writes })
    };
    let scenario = move |world: &Arc<World>| {
        let spawn = |&body: &fn(&World)| {
            let world = world.clone();
            thread::spawn(move || body(&world))
        };
        threads.iter().map(spawn).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
    };
    let seen = evictions.clone();
    model::explore(2000, world, scenario, move |world| {
        let status = world.region.status();
        assert!(status.phase == Phase::Resident && !status.busy);
        assert_eq!(world.on_device.load(SeqCst), world.writes.load(SeqCst), "a write was lost");
        seen.fetch_add(world.region.stats().evictions, SeqCst);
        check(world);
    });
    assert!(evictions.load(SeqCst) > 100, "it hardly ever left");
}

#[test]
fn a_region_never_leaves_under_a_pin_and_never_loses_a_write() {
    explore(
        &[
            |it| (0..4).for_each(|_| it.evict_and_wake()),
            World::lease,
            |it| (0..2).for_each(|_| _ = it.write()),
            World::read,
        ],
        |_| (),
    );
}

#[test]
fn a_closed_region_ends_with_its_last_lease() {
    explore(&[World::evict_and_wake, World::lease, World::lease, |it| it.region.close(Vec::new())], |it| {
        assert!(it.region.status().ended)
    });
}
