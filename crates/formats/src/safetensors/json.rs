//! The rules that a file's JSON must follow beyond its grammar, and the wording of its values in messages.

use std::fmt;

use indexmap::IndexMap;
use pelton_ir::{Result, bail, ensure};
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Value, json};

const MOST_DEPTH: isize = 256;

/// The fields of an object in their order, with the values still as text.
pub type Object<'a> = IndexMap<String, &'a RawValue>;

/// Parses an object. A repeated key is an error, since two readers could disagree about its value.
pub fn object(text: &str) -> serde_json::Result<Object<'_>> {
    struct UniqueKeys;

    impl<'a> Visitor<'a> for UniqueKeys {
        type Value = Object<'a>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a JSON object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Object<'a>, A::Error> {
            let mut fields = Object::new();
            while let Some((key, value)) = map.next_entry::<String, _>()? {
                if fields.insert(key.clone(), value).is_some() {
                    return Err(Error::custom(format!("the key {} appears twice", quoted(&key))));
                }
            }
            Ok(fields)
        }
    }

    let mut parser = serde_json::Deserializer::from_str(text);
    parser.deserialize_map(UniqueKeys).and_then(|fields| parser.end().map(|()| fields))
}

/// Refuses what is unsafe to give to a host's JSON parser: nesting that could exhaust its stack, and NaN or Infinity,
/// which Python would take for numbers.
pub fn screen(text: &str, what: &str) -> Result<()> {
    let (mut depth, mut is_in_string, mut characters) = (0, false, text.char_indices());
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '"' => is_in_string = !is_in_string,
            _ if is_in_string => {}
            '[' | '{' => depth += 1,
            ']' | '}' => depth -= 1,
            _ => {
                if let Some(word) = ["NaN", "Infinity"].into_iter().find(|word| text[at..].starts_with(word)) {
                    bail!(Value, "{what} is corrupt, as it is not valid JSON: {word} is not a number");
                }
            }
        }
        ensure!(depth <= MOST_DEPTH, Value, "{what} is nested more than {MOST_DEPTH} deep");
    }
    Ok(())
}

/// Writes a value as Python would, since most readers of a message know that language, and cuts a long one short.
pub fn brief(value: &Value) -> String {
    let text = match value {
        Value::Null => "None".into(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.into(),
        Value::String(text) => format!("'{}'", text.escape_debug()),
        Value::Array(items) => format!("[{}]", items.iter().map(brief).collect::<Vec<_>>().join(", ")),
        other => other.to_string(),
    };
    text.char_indices().nth(120).map(|(end, _)| format!("{}...", &text[..end])).unwrap_or(text)
}

pub fn quoted(name: &str) -> String {
    brief(&json!(name))
}

/// Writes a count with commas between its thousands.
pub fn commas(count: usize) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", commas(count / 1000), count % 1000) }
}
