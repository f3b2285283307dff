//! A member's name in the form that is quickest to find in JSON text.

/// The bytes of `"name":`, as two words with their masks.
#[derive(Clone, Copy)]
pub struct QuotedName {
    words: [u128; 2],
    masks: [u128; 2],
    pub len: usize,
}

impl QuotedName {
    /// None for a name that is long, or that JSON must escape.
    pub fn new(name: &str) -> Option<Self> {
        let quoted = format!("\"{name}\":");
        let (mut bytes, mut mask) = ([0; 32], [0; 32]);
        bytes.get_mut(..quoted.len())?.copy_from_slice(quoted.as_bytes());
        mask[..quoted.len()].fill(u8::MAX);
        let words = |bytes: [u8; 32]| [0, 1].map(|at| u128::from_le_bytes(bytes.as_chunks().0[at]));
        let is_plain = !name.bytes().any(|byte| matches!(byte, b'"' | b'\\' | ..0x20));
        is_plain.then(|| Self { words: words(bytes), masks: words(mask), len: quoted.len() })
    }

    /// It may miss the name near the end of the text.
    #[inline(always)]
    pub fn begins(&self, text: &[u8]) -> bool {
        let has = |at: usize| {
            let word = text.as_chunks().0.get(at).map(|bytes| u128::from_le_bytes(*bytes));
            word.is_some_and(|word| word & self.masks[at] == self.words[at])
        };
        has(0) && (self.len <= 16 || has(1))
    }
}
