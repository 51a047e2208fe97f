//! The WGSL that expressions call, from which a shader takes only what it needs.
//!
//! A file is a row of declarations with blank lines between them and none within. Where one text serves several types,
//! it has placeholders that begin with `$`. Every declared name begins with `s_`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

const PLAIN: &[&str] = &[
    include_str!("library/activation.wgsl"),
    include_str!("library/exponential.wgsl"),
    include_str!("library/float32.wgsl"),
    include_str!("library/float64.wgsl"),
    include_str!("library/half.wgsl"),
    include_str!("library/logarithm.wgsl"),
    include_str!("library/power.wgsl"),
    include_str!("library/random.wgsl"),
    include_str!("library/trigonometry.wgsl"),
];
const FOR_EACH_FLOAT: &[&str] = &[include_str!("library/float_bits.wgsl"), include_str!("library/float_parts.wgsl")];
const FOR_EACH_INTEGER: &[&str] = &[include_str!("library/integer.wgsl")];

/// Each placeholder, with its text for each type.
type Placeholders<const TYPES: usize> = &'static [(&'static str, [&'static str; TYPES])];

const FLOATS: Placeholders<2> = &[
    ("$T", ["f32", "f64"]),
    ("$Float", ["f32", "u64"]),
    ("$Bits", ["u32", "u64"]),
    ("$Signed", ["i32", "i64"]),
    ("$WIDTH", ["32", "64"]),
    ("$FRACTION", ["23", "52"]),
    ("$BIAS", ["127", "1023"]),
    ("$SIGN", ["0x80000000u", "0x8000000000000000lu"]),
    ("$HALF", ["0x3f000000u", "0x3fe0000000000000lu"]),
    ("$ONE", ["0x3f800000u", "0x3ff0000000000000lu"]),
    ("$INFINITY", ["0x7f800000u", "0x7ff0000000000000lu"]),
    ("$NAN", ["0x7fc00000u", "0x7ff8000000000000lu"]),
];
const INTEGERS: Placeholders<4> = &[("$T", ["i32", "u32", "i64", "u64"]), ("$WIDTH", ["32", "32", "64", "64"])];

/// Each declaration by its name, without comments.
static LIBRARY: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let files = PLAIN.iter().map(|&file| file.to_owned());
    let files = files.chain(instances(FOR_EACH_FLOAT, FLOATS)).chain(instances(FOR_EACH_INTEGER, INTEGERS));
    files.flat_map(|file| split(&file)).collect()
});

fn instances<const TYPES: usize>(files: &[&str], placeholders: Placeholders<TYPES>) -> impl Iterator<Item = String> {
    let filled = move |file: &str, at: usize| {
        placeholders.iter().fold(file.to_owned(), |text, (placeholder, values)| text.replace(placeholder, values[at]))
    };
    files.iter().flat_map(move |file| (0..TYPES).map(move |at| filled(file, at)))
}

fn split(file: &str) -> Vec<(String, String)> {
    let lines: Vec<_> = file.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let declarations = lines.split(|line| line.is_empty()).map(|lines| lines.join("\n") + "\n");
    declarations.filter_map(|text| Some((own_names(&text).next()?.to_owned(), text.clone()))).collect()
}

fn own_names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("s_"))
}

/// The declarations that a shader mentions, and all that they need in turn. WGSL does not mind their order.
pub fn declarations(shader: &str) -> String {
    let (mut needed, mut unread) = (BTreeSet::new(), vec![shader]);
    while let Some(text) = unread.pop() {
        unread.extend(own_names(text).filter(|&name| needed.insert(name)).map(|name| LIBRARY[name].as_str()));
    }
    needed.into_iter().map(|name| LIBRARY[name].as_str()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_declaration_is_whole_and_mentions_only_others() {
        for (name, text) in LIBRARY.iter() {
            assert!(!text.contains('$'), "{name} has an unknown placeholder");
            assert_eq!(text.matches('{').count(), text.matches('}').count(), "{name} has a blank line");
            assert!(own_names(text).all(|other| LIBRARY.contains_key(other)), "{name} mentions an unknown name");
        }
    }

    #[test]
    fn a_shader_gets_only_what_it_needs() {
        let source = declarations("s_sigmoid(x)");
        assert!(source.contains("fn s_sigmoid(") && source.contains("fn s_scaled_exp("));
        assert!(!source.contains("fn s_log(") && !source.contains("u64"));
    }
}
