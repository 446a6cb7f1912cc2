//! Prints the names of functions and atoms, as Erlang's `~tp` and Elixir's `Exception.format_mfa/3` do.

use std::fmt::Write;

/// Erlang's reserved words, which as atoms need quotes.
const RESERVED: &[&str] = &[
    "after", "and", "andalso", "band", "begin", "bnot", "bor", "bsl", "bsr", "bxor", "case", "catch", "cond", "div",
    "end", "fun", "if", "let", "not", "of", "or", "orelse", "receive", "rem", "try", "when", "xor",
];

/// Reserved since `maybe` expressions came to be on by default.
const RESERVED_SINCE_27: &[&str] = &["else", "maybe"];

/// Names of Elixir functions that are no identifiers, and yet need no quotes.
const ELIXIR_OPERATORS: &[&str] = &[
    "!", "!=", "!==", "&", "&&", "&&&", "*", "**", "+", "++", "+++", "-", "--", "---", "->", ".", "..", "...", "/",
    "<", "<-", "<<<", "<<~", "<=", "<>", "<~", "<~>", "=", "==", "===", "=~", ">", ">=", ">>>", "@", "\\\\", "^", "|",
    "|>", "||", "|||", "~>", "~>>",
];

/// A function's name, in Elixir's form if its module is Elixir's. Which atoms need quotes depends on the OTP `release`.
pub(super) fn function(module: &str, function: &str, arity: u64, release: u32) -> String {
    if !module.starts_with("Elixir.") {
        return format!("{}:{}/{arity}", atom(module, release), atom(function, release));
    }
    let module = elixir_module(module);
    match enclosing_function(function) {
        Some((outer, outer_arity)) => {
            format!("anonymous fn/{arity} in {module}.{}/{outer_arity}", elixir_function(outer))
        }
        None => format!("{module}.{}/{arity}", elixir_function(function)),
    }
}

/// An atom that stands alone, such as a registered name.
pub(super) fn name(text: &str, release: u32) -> String {
    if text.starts_with("Elixir.") { elixir_module(text) } else { atom(text, release) }
}

/// An atom in Erlang's form, with quotes if it needs them.
fn atom(text: &str, release: u32) -> String {
    let lower = |c| matches!(c, 'a'..='z' | 'ß'..='ö' | 'ø'..='ÿ');
    let inner = |c| lower(c) || matches!(c, 'A'..='Z' | 'À'..='Ö' | 'Ø'..='Þ' | '0'..='9' | '_' | '@');
    let reserved = RESERVED.contains(&text) || (release >= 27 && RESERVED_SINCE_27.contains(&text));
    if text.starts_with(lower) && text.chars().all(inner) && !reserved {
        return text.into();
    }
    quote(text, '\'', |out, code| write!(out, "\\{code:03o}"))
}

/// Puts `text` between two `mark`s, with escapes. `other` writes a control character that has no escape such as `\n`.
fn quote(text: &str, mark: char, other: impl Fn(&mut String, u32) -> std::fmt::Result) -> String {
    let mut out = String::from(mark);
    for character in text.chars() {
        match "\n\r\t\x0b\x08\x0c\x1b\x7f".find(character) {
            Some(index) => out.extend(['\\', char::from(b"nrtvbfed"[index])]),
            None if character == mark || character == '\\' => out.extend(['\\', character]),
            None if character.is_control() => drop(other(&mut out, character.into())),
            None => out.push(character),
        }
    }
    out.push(mark);
    out
}

fn elixir_quote(text: &str) -> String {
    let escape = |out: &mut String, code| match code {
        0 => write!(out, "\\0"),
        7 => write!(out, "\\a"),
        _ => write!(out, "\\x{code:02X}"),
    };
    quote(text, '"', escape).replace("#{", "\\#{")
}

/// `module` starts with `Elixir.`. That prefix is dropped if the rest is an alias that Elixir would read back as
/// `module`.
fn elixir_module(module: &str) -> String {
    let alias = &module["Elixir.".len()..];
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_uppercase())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if !alias.split('.').all(is_part) {
        format!(":{}", elixir_quote(module))
    } else if alias.split('.').next() == Some("Elixir") {
        module.into()
    } else {
        alias.into()
    }
}

fn elixir_function(name: &str) -> String {
    let stem = name.strip_suffix(['?', '!']).unwrap_or(name);
    let starts_well = stem.starts_with(|c: char| c == '_' || (c.is_alphabetic() && !c.is_uppercase()));
    let is_identifier = starts_well && stem.chars().all(|c| c.is_alphanumeric() || c == '_');
    if is_identifier || ELIXIR_OPERATORS.contains(&name) { name.into() } else { elixir_quote(name) }
}

/// The name and arity of the function that a fun is defined in. The compiler names a fun `-NAME/ARITY-fun-N-`.
fn enclosing_function(name: &str) -> Option<(&str, &str)> {
    let (outer, rest) = name.strip_prefix('-')?.rsplit_once('/')?;
    match rest.split('-').collect::<Vec<_>>()[..] {
        [arity, _, _, ""] => Some((outer, arity)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::function;

    #[test]
    fn erlang_atoms_are_quoted_as_the_shell_quotes_them() {
        let cases = [
            ("map", "m:map/1"),
            ("größe@1", "m:größe@1/1"),
            ("-run/1-fun-0-", "m:'-run/1-fun-0-'/1"),
            ("end", "m:'end'/1"),
            ("maybe", "m:'maybe'/1"),
            ("", "m:''/1"),
            ("函数", "m:'函数'/1"),
            ("a'b\\c\n\x01\u{85}", r"m:'a\'b\\c\n\001\205'/1"),
        ];
        for (name, expected) in cases {
            assert_eq!(function("m", name, 1, 27), expected);
        }
        assert_eq!(function("m", "maybe", 1, 25), "m:maybe/1");
    }

    #[test]
    fn elixir_functions_are_named_as_in_its_stack_traces() {
        let cases = [
            ("Elixir.Enum", "map", "Enum.map/2"),
            ("Elixir.My.App", "valid?", "My.App.valid?/2"),
            ("Elixir.Kernel", "++", "Kernel.++/2"),
            ("Elixir.A", "-run/1-fun-0-", "anonymous fn/2 in A.run/1"),
            ("Elixir.Enum", "-map/2-lists^map/1-0-", "Enum.\"-map/2-lists^map/1-0-\"/2"),
            ("Elixir.A", "MACRO-x", "A.\"MACRO-x\"/2"),
            ("Elixir.lower", "f", ":\"Elixir.lower\".f/2"),
        ];
        for (module, name, expected) in cases {
            assert_eq!(function(module, name, 2, 27), expected);
        }
    }
}
