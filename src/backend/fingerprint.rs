//! The definition of a fingerprint. `cuda/builtin.cu` computes the same sum on a GPU.
//!
//! A group's ranges are each padded with zeros to whole 16-byte words, and the words are numbered through
//! the group. Each word goes through seven rounds of the Philox-4x32 permutation, keyed by its number, and
//! the results are added in two 64-bit lanes. Addition lets any number of threads work in any order. Since
//! the permutation is a bijection, a change within one word always changes the sum. It is no defence against
//! someone who sets out to make a collision.

use super::Span;

pub(super) const WORD: u64 = 16;

/// The fingerprint of one range that is in host memory, taken piece by piece. Needs no driver.
#[derive(Default)]
pub(crate) struct HostFingerprint {
    sum: Sum,
    /// The start of a word that the last piece cut.
    started: Vec<u8>,
    words: u64,
}

impl HostFingerprint {
    pub fn add(&mut self, mut piece: &[u8]) {
        if !self.started.is_empty() {
            let (front, rest) = piece.split_at(piece.len().min(WORD as usize - self.started.len()));
            self.started.extend_from_slice(front);
            if self.started.len() < WORD as usize {
                return;
            }
            self.sum.add_range(&self.started, self.words);
            (self.words, piece) = (self.words + 1, rest);
        }
        let (whole, tail) = piece.split_at(piece.len() - piece.len() % WORD as usize);
        self.sum.add_range(whole, self.words);
        self.words += whole.len() as u64 / WORD;
        tail.clone_into(&mut self.started);
    }

    pub fn finish(&self) -> u128 {
        let (mut sum, bytes) = (self.sum, self.words * WORD + self.started.len() as u64);
        sum.add_range(&self.started, self.words);
        sum.finish(Sum::of_lengths(&[Span { address: 0, bytes }]))
    }
}

/// A partial fingerprint.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum(pub u64, pub u64);

impl Sum {
    #[inline(always)]
    pub fn add(&mut self, other: Sum) {
        *self = Sum(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1));
    }

    #[inline(always)]
    fn add_word(&mut self, word: u128, position: u64) {
        let (mut a, mut b, mut c, mut d) =
            (word as u32, (word >> 32) as u32, (word >> 64) as u32, (word >> 96) as u32);
        let (mut low, mut high) = (position as u32, (position >> 32) as u32);
        let mut rounds = 7;
        while rounds > 0 {
            let (p, q) = (a as u64 * 0xD251_1F53, c as u64 * 0xCD9E_8D57);
            (a, b, c, d) = ((q >> 32) as u32 ^ b ^ low, q as u32, (p >> 32) as u32 ^ d ^ high, p as u32);
            (low, high) = (low.wrapping_add(0x9E37_79B9), high.wrapping_add(0xBB67_AE85));
            rounds -= 1;
        }
        self.add(Sum(a as u64 | (b as u64) << 32, c as u64 | (d as u64) << 32));
    }

    /// Adds a range whose first word has the number `position`.
    pub fn add_range(&mut self, bytes: &[u8], position: u64) {
        let (words, tail) = bytes.as_chunks::<16>();
        for (index, word) in words.iter().enumerate() {
            self.add_word(u128::from_le_bytes(*word), position + index as u64);
        }
        if !tail.is_empty() {
            let mut word = [0; 16];
            word[..tail.len()].copy_from_slice(tail);
            self.add_word(u128::from_le_bytes(word), position + words.len() as u64);
        }
    }

    /// The ranges' lengths, as words numbered down from the top, where no data reaches.
    pub fn of_lengths(group: &[Span]) -> Sum {
        let mut sum = Sum::default();
        for (index, range) in group.iter().enumerate() {
            sum.add_word(range.bytes.into(), !(index as u64));
        }
        sum
    }

    /// The fingerprint of a group, from the sum of its words and that of its lengths.
    pub fn finish(mut self, lengths: Sum) -> u128 {
        self.add(lengths);
        u128::from(self.0) | u128::from(self.1) << 64
    }
}
