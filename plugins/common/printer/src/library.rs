//! The functions that expressions call, from which a kernel takes only what it needs.
//!
//! A file is a row of declarations with blank lines between them and none within. Where one text serves several types,
//! it has placeholders that begin with `$`. Every declared name begins with `s_`.

use std::collections::{BTreeMap, BTreeSet};

/// Each placeholder, with its text for each type.
pub type Placeholders<const TYPES: usize> = &'static [(&'static str, [&'static str; TYPES])];

/// The declarations of each name, without comments.
#[derive(Default)]
pub struct Library(BTreeMap<String, String>);

impl Library {
    pub fn with<const TYPES: usize>(mut self, files: &[&str], placeholders: Placeholders<TYPES>) -> Self {
        for (file, at) in files.iter().flat_map(|file| (0..TYPES).map(move |at| (file, at))) {
            let text =
                placeholders.iter().fold((*file).to_owned(), |text, (name, values)| text.replace(name, values[at]));
            let lines: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            for declaration in lines.split(|line| line.is_empty()).map(|lines| lines.join("\n") + "\n") {
                if let Some(name) = own_names(&declaration).next() {
                    self.0.entry(name.to_owned()).or_default().push_str(&declaration);
                }
            }
        }
        self
    }

    /// Those that a text mentions, each after all that it needs in turn.
    pub fn declarations(&self, text: &str) -> String {
        let mut declarations = String::new();
        self.add_needed(text, &mut BTreeSet::new(), &mut declarations);
        declarations
    }

    fn add_needed<'a>(&'a self, text: &'a str, seen: &mut BTreeSet<&'a str>, declarations: &mut String) {
        for name in own_names(text) {
            if seen.insert(name) {
                self.add_needed(&self.0[name], seen, declarations);
                declarations.push_str(&self.0[name]);
            }
        }
    }
}

fn own_names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("s_"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cuda, wgsl};

    #[test]
    fn every_declaration_is_whole_and_mentions_only_others() {
        for Library(library) in [&*wgsl::LIBRARY, &*cuda::LIBRARY] {
            for (name, text) in library {
                assert!(!text.contains('$'), "{name} has an unknown placeholder");
                assert_eq!(text.matches('{').count(), text.matches('}').count(), "{name} has a blank line");
                assert!(own_names(text).all(|other| library.contains_key(other)), "{name} mentions an unknown name");
            }
        }
    }

    #[test]
    fn a_kernel_gets_only_what_it_needs_and_in_order() {
        let source = wgsl::LIBRARY.declarations("s_sigmoid(x)");
        assert!(source.find("fn s_scaled_exp(").unwrap() < source.find("fn s_sigmoid(").unwrap());
        assert!(!source.contains("fn s_log(") && !source.contains("u64"));
    }
}
