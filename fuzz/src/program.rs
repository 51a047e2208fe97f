//! Changes a size or a dtype throughout a program. Changed in one place, it would only disagree with the others.

use pelton_ir::encoding::Encode;
use pelton_ir::{DType, Size};

use crate::dice::Dice;

const SIZES: [i64; 14] = [0, 0, 1, 1, 2, 3, 4, 5, 6, 17, -1, 1 << 31, 1 << 50, i64::MAX];

fn spelled(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.write(&mut bytes);
    bytes
}

/// None if it has nothing of the kind that the seed picks.
pub fn mutate(program: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut dice = Dice(seed.into());
    let words: Vec<_> = match dice.below(4) {
        0 => DType::ALL.iter().map(spelled).collect(),
        _ => SIZES.iter().map(|&size| spelled(&Size::from(size))).collect(),
    };
    // A size of zero is a lone zero byte, which cannot be told from others.
    let is_present = |word: &&Vec<u8>| word.len() > 1 && program.windows(word.len()).any(|window| window == *word);
    let present: Vec<_> = words.iter().filter(is_present).collect();
    let (old, new) = (present.get(dice.below(present.len().max(1)))?, &words[dice.below(words.len())]);
    let (mut changed, mut rest, skips_some) = (Vec::new(), program, dice.below(2) == 0);
    while let Some(at) = rest.windows(old.len()).position(|window| window == *old) {
        changed.extend(&rest[..at]);
        changed.extend(if skips_some && dice.below(2) == 0 { old } else { new });
        rest = &rest[at + old.len()..];
    }
    Some([&changed, rest].concat())
}
