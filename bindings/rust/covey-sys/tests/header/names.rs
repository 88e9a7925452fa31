//! Finds the names in a header. Their types and values are left to the C compiler.

use std::collections::BTreeSet;

/// Include guards, and the macro that defines a plugin's entry point in C.
const ONLY_FOR_C: [&str; 7] = [
    "COVEY_H",
    "COVEY_MODELS_H",
    "COVEY_PROFILER_H",
    "COVEY_PLUGIN_H",
    "COVEY_PLUGIN_EXPORT",
    "COVEY_PLUGIN_LINKAGE",
    "covey_plugin_entry",
];

fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|character| !is_word(character)).filter(|word| !word.is_empty())
}

fn without_comments(text: &str) -> String {
    let mut pieces = text.split("/*");
    let start = pieces.next().unwrap_or_default();
    [start].into_iter().chain(pieces.map(|piece| piece.split_once("*/").unwrap().1)).collect()
}

/// Splits at each `separator` that is outside all parentheses.
fn split_outside(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    text.split(move |character| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        character == separator && depth == 0
    })
}

/// The name in `int x`, `int x[3]` or `int (*x)(void *context)`.
fn declared(declarator: &str) -> Option<&str> {
    match declarator.split_once("(*") {
        Some((_, rest)) => words(rest).next(),
        None => words(declarator.split('[').next()?).next_back(),
    }
}

/// Every word with Covey's prefix, each field as `struct.field`, and each function as `function(parameter, ...)`.
pub fn declared_in(header: &str) -> BTreeSet<String> {
    let code = without_comments(header);
    let is_coveys = |word: &&str| word.to_lowercase().starts_with("covey_") && !ONLY_FOR_C.contains(word);
    let mut names: BTreeSet<String> = words(&code).filter(is_coveys).map(String::from).collect();

    for definition in code.split("typedef struct ").skip(1) {
        let Some((name, rest)) = definition.split_once(" {").filter(|(name, _)| name.chars().all(is_word)) else {
            continue;
        };
        let fields = rest.split_once('}').unwrap().0.split(';').flat_map(|line| split_outside(line, ','));
        names.extend(fields.filter_map(declared).map(|field| format!("{name}.{field}")));
    }

    let joined = code.replace("\\\n", " ");
    let declarations = Vec::from_iter(joined.lines().filter(|line| !line.starts_with('#'))).join(" ");
    for statement in declarations.split(';') {
        let Some((start, rest)) = statement.split_once('(').filter(|(_, rest)| !rest.starts_with('*')) else {
            continue;
        };
        let parameters = split_outside(rest, ',').filter_map(declared).filter(|name| *name != "void");
        names.insert(format!("{}({})", words(start).next_back().unwrap(), Vec::from_iter(parameters).join(", ")));
    }
    names
}
