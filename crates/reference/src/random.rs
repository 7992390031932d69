//! Repeatable choices.

/// The SplitMix64 generator, from its seed.
pub struct Random(pub u64);

impl Random {
    /// Any 64 bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A number from 0 to `limit`, which may be it.
    pub fn up_to(&mut self, limit: usize) -> usize {
        self.bits() as usize % (limit + 1)
    }

    /// A size up to `limit`, with every order of magnitude as likely as another.
    pub fn size(&mut self, limit: usize) -> usize {
        let halvings = self.up_to(limit.max(1).ilog2() as usize);
        self.up_to(limit >> halvings)
    }

    /// `len` bytes.
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.next_multiple_of(8)];
        bytes.chunks_exact_mut(8).for_each(|word| word.copy_from_slice(&self.bits().to_le_bytes()));
        bytes.truncate(len);
        bytes
    }

    /// Puts `items` in any order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.up_to(last)));
    }
}
