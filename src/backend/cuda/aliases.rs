//! The addresses by which kernels reach pinned memory.
//!
//! Under WSL2, among others, a card cannot use the host's pointer to memory that `cuMemHostRegister` pinned
//! (`CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM` is 0). The driver's copies take that pointer everywhere, but a
//! kernel there faults on it, and needs the alias from `cuMemHostGetDevicePointer`. One alias serves all cards.

use std::collections::BTreeMap;

use parking_lot::RwLock;

use crate::backend::{Span, Transfer};

/// Each pinned range's alias, by its address on the host.
#[derive(Default)]
pub(super) struct Aliases(RwLock<BTreeMap<u64, Span>>);

impl Aliases {
    pub fn insert(&self, range: Span, alias: u64) {
        self.0.write().insert(range.address, Span { address: alias, ..range });
    }

    pub fn remove(&self, range: Span) {
        self.0.write().remove(&range.address);
    }

    /// The same copies in a kernel's addresses. Pinned ranges that adjoin on the host need not in their aliases,
    /// so a copy is cut where one ends.
    pub fn translate(&self, copies: &[Transfer]) -> Vec<Transfer> {
        let aliases = self.0.read();
        let resolve = |address: u64| match aliases.range(..=address).next_back() {
            Some((start, alias)) if address - start < alias.bytes => {
                (alias.address + (address - start), alias.bytes - (address - start))
            }
            _ => (address, u64::MAX),
        };
        let mut translated = Vec::with_capacity(copies.len());
        for copy in copies {
            let mut done = 0;
            while done < copy.bytes {
                let ((from, readable), (to, writable)) = (resolve(copy.from + done), resolve(copy.to + done));
                let bytes = (copy.bytes - done).min(readable).min(writable);
                translated.push(Transfer { from, to, bytes });
                done += bytes;
            }
        }
        translated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_across_two_pinned_ranges_is_cut_and_device_addresses_are_kept() {
        let (aliases, copy) = (Aliases::default(), |from, to, bytes| Transfer { from, to, bytes });
        aliases.insert(Span { address: 100, bytes: 10 }, 900);
        aliases.insert(Span { address: 110, bytes: 10 }, 700);
        assert_eq!(
            aliases.translate(&[copy(105, 120, 8), copy(0, 119, 1)]),
            [copy(905, 120, 5), copy(700, 125, 3), copy(0, 709, 1)]
        );
        aliases.remove(Span { address: 100, bytes: 10 });
        assert_eq!(aliases.translate(&[copy(105, 0, 2)]), [copy(105, 0, 2)]);
    }
}
