//! Size classes, eight to each doubling, and the freed blocks that wait by size for their next request.

use std::collections::BTreeMap;

use crate::backend::Span;
use crate::stream::Marks;

const LARGEST: u64 = 64 << 20;

/// The least class that holds a block of `size`, or `size` if none does.
#[inline]
pub(super) fn class_of(size: u64) -> u64 {
    if size > LARGEST { size } else { ((size - 1) | ((1 << (size.ilog2() - 3)) - 1)) + 1 }
}

/// The addresses of freed blocks, each with its last uses. Those are swapped in and out, and only if there are any:
/// passing them by value was a third of the cost of an allocation.
#[derive(Default)]
pub(super) struct FreedBlocks {
    by_class: Vec<Vec<(u64, Marks)>>,
    others: BTreeMap<u64, Vec<(u64, Marks)>>,
}

/// The number of the class whose size this is.
#[inline]
fn number(size: u64) -> Option<usize> {
    let shift = size.ilog2() - 3;
    (size <= LARGEST && size.trailing_zeros() >= shift)
        .then(|| (shift as usize - 5) * 8 + (size >> shift) as usize - 8)
}

impl FreedBlocks {
    /// Takes a block of this size, and puts its last uses into `marks`, which is empty.
    #[inline(always)]
    pub fn take(&mut self, bytes: u64, marks: &mut Marks) -> Option<Span> {
        let list = match number(bytes) {
            Some(number) => self.by_class.get_mut(number),
            None => self.others.get_mut(&bytes),
        }?;
        let (address, last_uses) = list.last_mut()?;
        let block = Span { address: *address, bytes };
        if !last_uses.is_empty() {
            std::mem::swap(last_uses, marks);
        }
        list.truncate(list.len() - 1);
        Some(block)
    }

    /// Leaves `marks` empty.
    #[inline]
    pub fn give(&mut self, block: Span, marks: &mut Marks) {
        let list = match number(block.bytes) {
            Some(number) => {
                if number >= self.by_class.len() {
                    self.by_class.resize_with(number + 1, Vec::new);
                }
                &mut self.by_class[number]
            }
            None => self.others.entry(block.bytes).or_default(),
        };
        if marks.is_empty() {
            list.push((block.address, Marks::default()));
        } else {
            list.push((block.address, std::mem::take(marks)));
        }
    }

    pub fn into_blocks(self) -> impl Iterator<Item = (Span, Marks)> {
        let sizes = (0..).map(|number: u64| (8 + number % 8) << (5 + number / 8));
        let lists = sizes.zip(self.by_class).chain(self.others);
        lists.flat_map(|(bytes, list)| {
            list.into_iter().map(move |(address, marks)| (Span { address, bytes }, marks))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_wastes_under_an_eighth_and_each_block_comes_back_with_its_own_size() {
        let (mut freed, mut given) = (FreedBlocks::default(), Vec::new());
        for size in (1..2000).chain((1..200).map(|step| step * 1531)).map(|units| units * 256) {
            let class = class_of(size);
            assert!(
                (size..size + size / 8).contains(&class)
                    && class.is_multiple_of(256)
                    && class_of(class) == class
            );
            for bytes in [size, class] {
                freed.give(Span { address: bytes, bytes }, &mut Marks::default());
                given.push(bytes);
            }
            assert_eq!(freed.take(class, &mut Marks::default()).unwrap().address, given.pop().unwrap());
        }
        let mut left: Vec<_> =
            freed.into_blocks().map(|(span, _)| (span.address == span.bytes).then_some(span.bytes)).collect();
        left.sort();
        given.sort();
        assert_eq!(left, given.into_iter().map(Some).collect::<Vec<_>>());
    }
}
