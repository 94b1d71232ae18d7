//! An input as a series of choices: what to forge, how, and what to do with the result.
//!
//! Inputs describe changes to what the store has really written. So they are short, nearly all get past the
//! first decoder, and none depends on a checksum or a key.

use fastrand::Rng;

use crate::format::Wire;

/// An input that has run out chooses zeros.
pub(crate) struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    /// Calls `choose` with random choices.
    pub(crate) fn random<T>(rng: &mut Rng, choose: impl FnOnce(&mut Choices<'_>) -> T) -> T {
        let mut input = [0; 96];
        rng.fill(&mut input);
        choose(&mut Choices(&input))
    }

    fn take(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count.min(self.0.len())).unwrap_or_default()
    }

    fn integer(&mut self, bytes: usize) -> u64 {
        self.take(bytes).iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte))
    }

    /// A number below `bound`, or 0 if that is 0.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        let bytes = (usize::BITS - bound.saturating_sub(1).leading_zeros()).div_ceil(8);
        self.integer(bytes.max(1) as usize) as usize % bound.max(1)
    }

    pub(crate) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    /// `items` must not be empty.
    pub(crate) fn pick<'i, T>(&mut self, items: &'i [T]) -> &'i T {
        &items[self.below(items.len())]
    }

    /// Calls `forge` until the input has run out, or `most` times.
    pub(crate) fn repeat<E>(
        &mut self,
        most: usize,
        mut forge: impl FnMut(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        (0..most).try_for_each(|_| if self.0.is_empty() { Ok(()) } else { forge(self) })
    }

    /// Mostly a small number, one near `old`, or one near a power of two.
    pub(crate) fn number(&mut self, old: u64) -> u64 {
        match self.below(8) {
            0 | 1 => self.integer(1) % 48,
            2 => old.wrapping_add(self.integer(1) % 9).wrapping_sub(4),
            3 => u64::MAX - self.integer(1) % 2,
            4 => u64::MAX >> self.pick(&[1, 4, 5, 32, 33, 42, 44]),
            5 => (1u64 << self.below(64)).wrapping_add(self.integer(1) % 3).wrapping_sub(1),
            6 => self.integer(2),
            _ => self.integer(8),
        }
    }

    /// A place in `bytes`, or their end. Small bytes are favoured: they are tags, counts and lengths more
    /// often than parts of a hash. Those within a run of zeros are not.
    fn position(&mut self, bytes: &[u8]) -> usize {
        let is_padding = |at: usize| at > 0 && bytes.get(at - 1..at + 2) == Some(&[0; 3]);
        let small: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at] < 16 && !is_padding(at)).collect();
        if small.is_empty() || self.one_in(2) { self.below(bytes.len() + 1) } else { *self.pick(&small) }
    }

    /// Makes a few changes, mostly of the kind that leaves an encoding well-formed and its numbers wild.
    pub(crate) fn mutate(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for _ in 0..*self.pick(&[1, 1, 1, 2, 2, 4]) {
            let at = self.position(&bytes);
            let span = |choices: &mut Self| at..bytes.len().min(at + choices.below(256));
            let (range, new) = match self.below(16) {
                0..9 => {
                    let length = bytes[at..].iter().position(|&byte| byte < 0x80).map_or(0, |last| last + 1);
                    let old = u64::decode(&bytes[at..at + length]).unwrap_or(0);
                    (at..at + length, self.number(old).encode())
                }
                9..12 => {
                    let flipped = Vec::from_iter(bytes.get(at).map(|byte| byte ^ 1 << self.below(8)));
                    (at..at + flipped.len(), flipped)
                }
                12 => (span(self), Vec::new()),
                13 => (at..at, bytes[span(self)].to_vec()),
                kind => {
                    let length = 1 + self.below(8);
                    let end = if kind == 14 { at } else { bytes.len().min(at + length) };
                    (at..end, self.take(length).to_vec())
                }
            };
            bytes.splice(range, new);
        }
        bytes
    }

    /// A mutation that still decodes, or the same value if a few tries give none.
    pub(crate) fn mutated<T: Wire + Clone>(&mut self, value: &T) -> T {
        (0..6).find_map(|_| T::decode(&self.mutate(&value.encode())).ok()).unwrap_or_else(|| value.clone())
    }

    /// Drops, repeats or moves one of `items`, or mostly has `change` change it.
    pub(crate) fn mutate_list<T: Clone>(
        &mut self,
        items: &mut Vec<T>,
        change: impl FnOnce(&mut Self, &mut T),
    ) {
        if items.is_empty() {
            return;
        }
        let at = self.below(items.len());
        match self.below(12) {
            0..9 => change(self, &mut items[at]),
            9 => drop(items.remove(at)),
            10 => items.insert(self.below(items.len()), items[at].clone()),
            _ => {
                let other = self.below(items.len());
                items.swap(at, other);
            }
        }
    }
}
