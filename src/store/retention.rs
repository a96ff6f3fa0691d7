//! Retiring old generations, after a commit.

use std::collections::BTreeSet;

use super::directory::{DAMAGED, KEEP, MANIFEST, RELEASED, TRASH, generation_path, is_ours, is_shard_name};
use super::fs::{self, File, IoResult, LockKind, if_present};
use super::in_place;
use super::manifest::Manifest;
use super::writer::FolderWriter;
use crate::error::Error;

/// How many of the generations that are known to stay each save looks at again, in case a mark was deleted by hand.
const LOOKED_AT_AGAIN: usize = 8;

/// The generations of one directory that were found to stay, so that a save need not open each of them.
#[derive(Default)]
pub(crate) struct SparedGenerations {
    numbers: BTreeSet<u64>,
    looked_up_to: u64,
    /// In an object store: the shards of each.
    #[cfg(feature = "object-stores")]
    pub(super) shards: std::collections::HashMap<super::manifest::Id, Vec<String>>,
}

impl SparedGenerations {
    fn forget_a_few(&mut self) {
        let in_turn =
            self.numbers.range(self.looked_up_to + 1..).chain(self.numbers.range(..=self.looked_up_to));
        for number in in_turn.take(LOOKED_AT_AGAIN).copied().collect::<Vec<_>>() {
            self.numbers.remove(&number);
            self.looked_up_to = number;
        }
    }
}

impl FolderWriter {
    /// Retires all but the newest `retain` generations and those marked to keep. The save has succeeded by now, so
    /// trouble is only logged.
    pub fn retire_older(&self, retain: usize, spared: &mut SparedGenerations) {
        let warn = |failure| log::warn!("{}; the next checkpoint will try again", Error::from(failure));
        if self.names.iter().any(|name| name == RELEASED) {
            fs::remove_file(&self.next.root.join(RELEASED)).unwrap_or_else(warn);
            spared.numbers.clear();
        }
        spared.forget_a_few();
        for &number in self.older.iter().rev().skip(retain - 1) {
            if !spared.numbers.contains(&number) {
                self.retire_one(number)
                    .map_or_else(warn, |stays| spared.numbers.extend(stays.then_some(number)));
            }
        }
        self.forget_damage().unwrap_or_else(warn);
    }

    /// Returns whether the generation is to stay for good, as far as can be told now.
    fn retire_one(&self, number: u64) -> IoResult<bool> {
        let path = generation_path(&self.next.root, number);
        if !fs::stat(&path)?.is_dir() {
            return Ok(true);
        }
        // A reader holds a shared lock. Where directories cannot be locked, there is no telling.
        let lock = File::open_dir(&path)?.try_lock(LockKind::Exclusive);
        if matches!(lock, Ok(None)) {
            return Ok(false);
        }
        let names = fs::list(&path)?;
        let written_by_us = names.iter().any(|name| is_shard_name(name))
            || Manifest::read_id(&path.join(MANIFEST)).is_ok_and(|id| id.is_some());
        if !written_by_us || names.iter().any(|name| name == KEEP) {
            return Ok(true);
        }
        if self.is_in_place {
            in_place::hide(&self.next.root, number, self.next.access)?;
            return in_place::clear(&self.next.root, number).map(|()| false);
        }
        let trash = self.next.root.join(format!("{TRASH}{:032x}", rand::random::<u128>()));
        if names.iter().all(|name| is_ours(name)) {
            fs::rename(&path, &trash)?;
        } else {
            fs::create_dirs(&trash, self.next.access)?;
            for name in names.iter().filter(|name| is_ours(name)) {
                fs::rename(&path.join(name), &trash.join(name))?;
            }
        }
        self.sweeper.start(trash);
        Ok(false)
    }

    /// Drops the marks of damaged shards that no generation holds any more.
    fn forget_damage(&self) -> IoResult<()> {
        for shard in &self.damaged {
            let mut held = false;
            for &number in &self.older {
                held |=
                    if_present(fs::stat(&generation_path(&self.next.root, number).join(shard)))?.is_some();
            }
            if !held {
                fs::remove_file(&self.next.root.join(format!("{DAMAGED}{shard}")))?;
            }
        }
        Ok(())
    }
}
