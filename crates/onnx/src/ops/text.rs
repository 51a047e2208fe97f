//! Strings and n-grams. These run on the host, and so are never compiled.

use std::collections::{HashMap, HashSet};

use regex_lite::Regex;

use super::limits::check_room;
use super::prelude::*;
use crate::value::Table;

pub const OPERATORS: &[Operator] = &[
    op("RegexFullMatch", 1..=1, full_match),
    op("StringConcat", 2..=2, |_| {
        one(|c| {
            let (a, b) = (strings(c.value(0)?)?, strings(c.value(1)?)?);
            let shape = a.shape().broadcast(b.shape())?;
            let count = shape.element_count().known()?;
            check_room(&shape, size_of::<String>(), spread_bytes(a, count).saturating_add(spread_bytes(b, count)))?;
            let (shape, joined) = pairwise(a, b, |a, b| [a, b].concat())?;
            Table::new(shape, joined).map(Value::Strings)
        })
    }),
    op("StringNormalizer", 1..=1, normalize),
    op("StringSplit", 1..=1, split).giving(2),
    op("TfIdfVectorizer", 1..=1, count_ngrams),
];

pub fn strings(value: &Value) -> Result<&Table<String>> {
    let Value::Strings(strings) = value else { bail!(DType, "needs strings, not {}", value.describe()) };
    Ok(strings)
}

/// The bytes of its strings, once it is broadcast to so many elements.
fn spread_bytes(x: &Table<String>, count: usize) -> usize {
    x.items().iter().map(String::len).sum::<usize>().saturating_mul(count / x.items().len().max(1))
}

pub fn pairwise<T>(a: &Table<String>, b: &Table<String>, combine: fn(&str, &str) -> T) -> Result<(Shape, Vec<T>)> {
    let shape = a.shape().broadcast(b.shape())?;
    check_room(&shape, size_of::<T>() + 2 * size_of::<u64>(), 0)?;
    let places = |x: &Table<String>| {
        trace::outside(|| {
            arange(x.items().len())?.reshape(x.shape().clone())?.broadcast_to(shape.clone())?.to_vec::<u64>()
        })
    };
    let pairs = places(a)?.into_iter().zip(places(b)?);
    Ok((shape, pairs.map(|(i, j)| combine(&a.items()[i as usize], &b.items()[j as usize])).collect()))
}

fn full_match(a: &Attributes<'_>) -> Lowering {
    let pattern = a.required("pattern", Attributes::text);
    a.support(!ignores_case(&pattern) || pattern.is_ascii() && !pattern.contains("\\x"), "ignoring case beyond ASCII");
    let compiled = Regex::new(&pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
    let regex = a.checked("pattern", compiled.map_err(|cause| error!(Unsupported, "{cause}")));
    one(move |c| {
        let x = strings(c.value(0)?)?;
        let flags: Vec<_> =
            x.items().iter().map(|item| u8::from(regex.as_ref().is_some_and(|regex| regex.is_match(item)))).collect();
        Tensor::from_slice(&flags, x.shape().clone())?.astype(DType::Bool)
    })
}

/// Whether the pattern has a group that sets the flag `i`, such as `(?i)` or `(?si:`.
fn ignores_case(pattern: &str) -> bool {
    pattern.split("(?").skip(1).any(|group| group.chars().take_while(char::is_ascii_alphabetic).any(|flag| flag == 'i'))
}

fn normalize(a: &Attributes<'_>) -> Lowering {
    let unchanged: fn(&str) -> String = str::to_owned;
    let change = a.choice(
        "case_change_action",
        &[("NONE", unchanged), ("LOWER", str::to_lowercase), ("UPPER", str::to_uppercase)],
    );
    let compared = if a.flag("is_case_sensitive") { unchanged } else { str::to_lowercase };
    // Cases change by Unicode's general rules, which only these languages depart from.
    let locale = a.text("locale").unwrap_or_default();
    a.support(
        !["tr", "az", "lt"].iter().any(|language| locale.starts_with(language)),
        format_args!("the locale {locale:?}"),
    );
    let stops: HashSet<_> = a.texts("stopwords").unwrap_or_default().iter().map(|word| compared(word)).collect();
    one(move |c| {
        let x = strings(c.value(0)?)?;
        ensure!(
            matches!(x.shape().as_slice(), [_] | [Size::ONE, _]),
            Value,
            "the input must be one row, not of shape {}",
            x.shape()
        );
        let mut kept: Vec<_> =
            x.items().iter().filter(|word| !stops.contains(&compared(word))).map(|word| change(word)).collect();
        kept.resize(kept.len().max(1), String::new());
        Table::new(x.shape().with(x.shape().len() - 1, kept.len().into()), kept).map(Value::Strings)
    })
}

fn split(a: &Attributes<'_>) -> Lowering {
    let delimiter = a.text("delimiter").unwrap_or_default();
    let most =
        a.int("maxsplit").and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |splits| splits + 1);
    let parts_of = move |text: &String| -> Vec<String> {
        if !delimiter.is_empty() {
            return text.splitn(most, &delimiter).map(Into::into).collect();
        }
        let (mut parts, mut rest) = (Vec::new(), text.trim());
        while !rest.is_empty() {
            let (part, after) =
                rest.split_once(char::is_whitespace).filter(|_| parts.len() + 1 < most).unwrap_or((rest, ""));
            parts.push(part.into());
            rest = after.trim_start();
        }
        parts
    };
    values(move |c| {
        let x = strings(c.value(0)?)?;
        let rows: Vec<_> = x.items().iter().map(&parts_of).collect();
        let (counts, longest): (Vec<_>, _) =
            (rows.iter().map(|row| row.len() as i64).collect(), rows.iter().map(Vec::len).max().unwrap_or(0));
        let shape: Shape = x.shape().iter().cloned().chain([longest.into()]).collect();
        check_room(&shape, size_of::<String>(), 0)?;
        let padded =
            rows.into_iter().flat_map(|row| row.into_iter().chain(std::iter::repeat(String::new())).take(longest));
        Ok(vec![
            Value::Strings(Table::new(shape, padded.collect())?),
            Tensor::from_slice(&counts, x.shape().clone())?.into(),
        ])
    })
}

fn count_ngrams(a: &Attributes<'_>) -> Lowering {
    let [shortest, longest] =
        ["min_gram_length", "max_gram_length"].map(|name| a.required(name, Attributes::count).max(1));
    let most_skipped = a.required("max_skip_count", Attributes::int).max(0) as usize;
    let (counts, weighs) = a.choice("mode", &[("TF", (true, false)), ("IDF", (false, true)), ("TFIDF", (true, true))]);
    let (starts, columns) =
        (a.counts("ngram_counts", 0).unwrap_or_default(), a.counts("ngram_indexes", 0).unwrap_or_default());
    let as_text = |numbers: Vec<i64>| numbers.iter().map(i64::to_string).collect::<Vec<_>>();
    let pool = a.texts("pool_strings").or_else(|| a.ints("pool_int64s").map(as_text)).unwrap_or_default();
    let ends = starts.iter().skip(1).copied().chain([pool.len()]);
    let grams = (1..)
        .zip(starts.iter().zip(ends))
        .flat_map(|(len, (&start, end))| pool.get(start..end).unwrap_or_default().chunks(len));
    let grams: Vec<_> = grams.map(<[String]>::to_vec).collect();
    let (weights, width) = (a.floats("weights").filter(|_| weighs), columns.iter().max().map_or(0, |last| last + 1));
    a.require(
        grams.len() == columns.len() && weights.as_ref().is_none_or(|all| all.len() == grams.len()),
        "its n-grams, indexes and weights differ in number",
    );
    let (numbers, longest): (HashMap<_, _>, _) = (grams.into_iter().zip(0usize..).collect(), longest.min(starts.len()));
    one(move |c| {
        let x = c.value(0)?;
        check_room(x.shape()?, size_of::<String>(), 0)?;
        let words =
            if let Value::Strings(strings) = x { strings.items().to_vec() } else { as_text(c.known(0)?.to_vec()?) };
        let ([len] | [_, len]) = x.shape()?.as_slice() else { bail!(Value, "the input must have 1 or 2 dimensions") };
        let (len, shape) = (len.known()?, x.shape()?.with(x.shape()?.len() - 1, width.into()));
        let mut result = vec![0f32; check_room(&shape, size_of::<f32>(), 0)?];
        for (row, totals) in words.chunks(len.max(1)).zip(result.chunks_mut(width.max(1))) {
            let patterns = (shortest..=longest)
                .flat_map(|n| (1..=if n == 1 { 1 } else { most_skipped.min(len) + 1 }).map(move |step| (n, step)));
            for (n, step) in patterns {
                let gram = |start: usize| row[start..].iter().step_by(step).take(n).cloned().collect::<Vec<_>>();
                for &number in (0..len.saturating_sub((n - 1) * step)).filter_map(|start| numbers.get(&gram(start))) {
                    let (weight, total) =
                        (weights.as_ref().map_or(1.0, |all| all[number] as f32), &mut totals[columns[number]]);
                    *total = if counts { *total + weight } else { weight };
                }
            }
        }
        Tensor::from_slice(&result, shape)
    })
}
