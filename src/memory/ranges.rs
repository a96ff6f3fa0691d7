//! The free addresses of an arena: best fit, with coalescing. Each range keeps the marks of its last uses.
//!
//! Choices depend only on the sequence of calls, so a program that allocates the same sizes in the same
//! order gets the same addresses.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::Span;
use crate::stream::Marks;

#[derive(Default)]
pub(super) struct FreeRanges {
    by_address: BTreeMap<u64, (u64, Marks)>,
    by_size: BTreeSet<(u64, u64)>,
}

impl FreeRanges {
    /// The address of the smallest range that has `bytes`.
    pub fn best_fit(&self, bytes: u64) -> Option<u64> {
        self.by_size.range((bytes, 0)..).next().map(|&(_, address)| address)
    }

    /// The free range that holds all of `span`, and its marks.
    pub fn containing(&self, span: Span) -> Option<(Span, &Marks)> {
        let (&address, (bytes, marks)) = self.by_address.range(..=span.address).next_back()?;
        let range = Span { address, bytes: *bytes };
        (span.address.checked_add(span.bytes)? <= range.end()).then_some((range, marks))
    }

    /// Takes `span` if all of it is free.
    pub fn take(&mut self, span: Span) -> Option<Marks> {
        let (range, _) = self.containing(span)?;
        let mut marks = self.remove(range.address);
        marks.prune();
        self.insert(Span { address: range.address, bytes: span.address - range.address }, marks.clone());
        self.insert(Span { address: span.end(), bytes: range.end() - span.end() }, marks.clone());
        Some(marks)
    }

    pub fn give(&mut self, mut span: Span, mut marks: Marks) {
        if let Some((&address, &(bytes, _))) = self.by_address.range(..span.address).next_back()
            && address + bytes == span.address
        {
            marks.merge(&self.remove(address));
            span = Span { address, bytes: bytes + span.bytes };
        }
        if let Some(&(bytes, _)) = self.by_address.get(&span.end()) {
            marks.merge(&self.remove(span.end()));
            span.bytes += bytes;
        }
        self.insert(span, marks);
    }

    /// The free ranges that start in `range`, in address order.
    pub fn within(&self, range: Span) -> impl Iterator<Item = Span> {
        self.by_address
            .range(range.address..range.end())
            .map(|(&address, &(bytes, _))| Span { address, bytes })
    }

    fn insert(&mut self, span: Span, marks: Marks) {
        if span.bytes > 0 {
            self.by_size.insert((span.bytes, span.address));
            self.by_address.insert(span.address, (span.bytes, marks));
        }
    }

    fn remove(&mut self, address: u64) -> Marks {
        let (bytes, marks) = self.by_address.remove(&address).expect("a free range starts here");
        self.by_size.remove(&(bytes, address));
        marks
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn ranges_never_overlap_and_coalesce_back_into_one() {
        let whole = Span { address: 4096, bytes: 1 << 16 };
        let mut free = FreeRanges::default();
        free.give(whole, Marks::default());
        let (mut random, mut taken) = (StdRng::seed_from_u64(1), Vec::<Span>::new());
        for _ in 0..5000 {
            let bytes = random.random_range(1..600);
            if random.random_bool(0.55)
                && let Some(address) = free.best_fit(bytes)
            {
                let span = Span { address, bytes };
                assert!(free.take(span).is_some());
                assert!(free.take(span).is_none(), "taken twice");
                assert!(!taken.iter().any(|other| other.overlaps(span)));
                taken.push(span);
            } else if !taken.is_empty() {
                free.give(taken.swap_remove(random.random_range(0..taken.len())), Marks::default());
            }
        }
        taken.into_iter().for_each(|span| free.give(span, Marks::default()));
        assert_eq!(free.within(whole).collect::<Vec<_>>(), [whole]);
    }
}
