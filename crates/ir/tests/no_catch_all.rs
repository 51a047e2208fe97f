//! No `match` on an operation has a catch-all arm, in any crate or plugin, since a new operation would take that arm
//! unnoticed. Clippy's lint for this does not look into tuples or nested patterns, and cannot be limited to two enums.

use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ExprMatch, ItemImpl, Pat, Signature, UsePath};

/// Collects the functions in which there is such an arm.
#[derive(Default)]
struct Finder {
    function: String,
    is_self_an_operation: bool,
    found: Vec<String>,
}

fn is_operation(name: &syn::Ident) -> bool {
    name == "Op" || name == "Composite"
}

/// The constructor of a pattern, and the patterns inside it. Those of a struct come with the names of their fields.
fn parts(pattern: &Pat) -> (Option<&syn::Path>, Vec<(String, &Pat)>) {
    fn numbered<'a>(patterns: impl IntoIterator<Item = &'a Pat>) -> Vec<(String, &'a Pat)> {
        patterns.into_iter().enumerate().map(|(at, pattern)| (at.to_string(), pattern)).collect()
    }
    let label = |member: &syn::Member| match member {
        syn::Member::Named(name) => name.to_string(),
        syn::Member::Unnamed(index) => index.index.to_string(),
    };
    match pattern {
        Pat::Path(unit) => (Some(&unit.path), vec![]),
        Pat::TupleStruct(tuple) => (Some(&tuple.path), numbered(&tuple.elems)),
        Pat::Struct(of) => {
            (Some(&of.path), of.fields.iter().map(|field| (label(&field.member), &*field.pat)).collect())
        }
        Pat::Tuple(tuple) => (None, numbered(&tuple.elems)),
        Pat::Slice(slice) => (None, numbered(&slice.elems)),
        _ => (None, vec![]),
    }
}

/// The alternatives of a pattern, without its references, parentheses and `name @`.
fn alternatives(pattern: &Pat) -> Vec<&Pat> {
    match pattern {
        Pat::Or(or) => or.cases.iter().flat_map(alternatives).collect(),
        Pat::Reference(reference) => alternatives(&reference.pat),
        Pat::Paren(paren) => alternatives(&paren.pat),
        Pat::Ident(syn::PatIdent { subpat: Some((_, inner)), .. }) => alternatives(inner),
        _ => vec![pattern],
    }
}

impl Finder {
    fn names_an_operation(&self, pattern: &Pat) -> bool {
        alternatives(pattern).into_iter().map(parts).any(|(path, inner)| {
            let owner = path.and_then(|path| path.segments.iter().nth_back(1)).map(|segment| &segment.ident);
            owner.is_some_and(|owner| is_operation(owner) || (owner == "Self" && self.is_self_an_operation))
                || inner.iter().any(|(_, pattern)| self.names_an_operation(pattern))
        })
    }

    /// Whether `wide` takes anything in a place where `narrow` names an operation.
    fn catches_all(&self, wide: &Pat, narrow: &Pat) -> bool {
        let catches = |wide: &Pat, narrow: &Pat| match wide {
            Pat::Wild(_) | Pat::Rest(_) => self.names_an_operation(narrow),
            Pat::Ident(name) => name.ident != "None" && self.names_an_operation(narrow),
            _ => {
                let ((path, inner), (other_path, other_inner)) = (parts(wide), parts(narrow));
                let is_caught = |(label, narrow): &(String, &Pat)| match inner.iter().find(|(own, _)| own == label) {
                    Some((_, wide)) => self.catches_all(wide, narrow),
                    None => self.names_an_operation(narrow),
                };
                let variant = |path: Option<&syn::Path>| Some(path?.segments.last()?.ident.to_string());
                variant(path) == variant(other_path) && other_inner.iter().any(is_caught)
            }
        };
        alternatives(wide).into_iter().any(|wide| alternatives(narrow).into_iter().any(|narrow| catches(wide, narrow)))
    }
}

impl Visit<'_> for Finder {
    fn visit_signature(&mut self, signature: &Signature) {
        self.function = signature.ident.to_string();
    }

    fn visit_item_impl(&mut self, item: &ItemImpl) {
        self.is_self_an_operation =
            matches!(&*item.self_ty, syn::Type::Path(ty) if ty.path.get_ident().is_some_and(is_operation));
        visit::visit_item_impl(self, item);
    }

    /// Importing the variants would hide them from this test.
    fn visit_use_path(&mut self, path: &UsePath) {
        if is_operation(&path.ident) {
            self.found.push(format!("use {}::", path.ident));
        }
        visit::visit_use_path(self, path);
    }

    /// An arm with a guard is no catch-all, since the compiler does not count it as covering anything.
    fn visit_expr_match(&mut self, expr: &ExprMatch) {
        let mut unguarded = expr.arms.iter().filter(|arm| arm.guard.is_none());
        if unguarded.any(|wide| expr.arms.iter().any(|narrow| self.catches_all(&wide.pat, &narrow.pat))) {
            self.found.push(self.function.clone());
        }
        visit::visit_expr_match(self, expr);
    }
}

fn catch_alls(source: &str) -> Vec<String> {
    let mut finder = Finder::default();
    finder.visit_file(&syn::parse_file(source).unwrap());
    finder.found
}

/// Gives the number of files that it has read. Tests and build outputs are left out.
fn search(path: &Path, found: &mut Vec<String>) -> usize {
    if path.is_dir() && !path.ends_with("target") && !path.ends_with("tests") {
        return fs::read_dir(path).unwrap().map(|entry| search(&entry.unwrap().path(), found)).sum();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return 0;
    }
    let source = fs::read_to_string(path).unwrap();
    if source.contains("Op") || source.contains("Composite") {
        found.extend(catch_alls(&source).iter().map(|function| format!("{}: {function}", path.display())));
    }
    1
}

#[test]
fn no_match_on_an_operation_has_a_catch_all_arm() {
    let mut found = Vec::new();
    for folder in ["../../crates", "../../plugins"] {
        assert!(search(Path::new(folder), &mut found) > 0, "{folder} has no sources");
    }
    assert!(found.is_empty(), "list the variants, read a column of the table or use `lookup!` in {found:#?}");
}

#[test]
fn catch_all_arms_are_told_from_others() {
    for (arms, is_found) in [
        ("Op::Copy => 0, _ => 1", true),
        ("Op::Copy | Op::After => 0, other => 1", true),
        ("(&Op::Cast(_), [x]) => 0, (_, []) => 1", true),
        ("NodeKind::Op(op @ Op::Full { .. }) => 0, NodeKind::Op(op) => 1", true),
        ("Op::Composite(Composite::Linear) => 0, Op::Composite(_) => 1", true),
        ("Step { op: Op::Copy, .. } => 0, Step { .. } => 1", true),
        ("Op::Copy => 0, _ if op.is_view() => 1, Op::Select => 2", false),
        ("NodeKind::Op(op) => 0, _ => 1", false),
        ("Some(Op::Copy) => 0, None => 1", false),
        ("BinaryOp::Add => 0, _ => 1", false),
    ] {
        assert_eq!(!catch_alls(&format!("fn f() {{ match x {{ {arms} }} }}")).is_empty(), is_found, "{arms}");
    }
    assert_eq!(catch_alls("impl Op { fn f() { match x { Self::Copy => 0, _ => 1 } } }"), ["f"]);
    assert_eq!(catch_alls("use pelton_ir::Op::*;"), ["use Op::"]);
}
