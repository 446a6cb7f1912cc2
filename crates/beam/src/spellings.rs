//! Matches a function's name as a user typed it, which may be as beamsight prints it or as Erlang or Elixir writes it.

use crate::names;

/// What GCC and LLVM append to the names of a C function's copies and parts.
const C_SUFFIXES: [&str; 6] = [".isra.", ".part.", ".constprop.", ".lto_priv.", ".llvm.", ".cold"];

/// A name that a user typed, in its [`normalised`] form.
pub(super) struct TypedName(String);

/// `name` without the punctuation that only some spellings have: quotes, spaces, and a leading `:` or `&`.
fn normalised(name: &str) -> String {
    name.replace(['\'', '"', ' '], "").trim_start_matches([':', '&']).into()
}

/// `name` without the ` (file:line)` that `--lines` appends.
fn without_location(name: &str) -> &str {
    let name = name.trim();
    name.strip_suffix(')').and_then(|rest| rest.rsplit_once(" (")).map_or(name, |(function, _)| function)
}

/// Whether `typed` looks like the name of an Erlang or Elixir function, and not like one of C, C++ or Rust.
pub(crate) fn is_erlang_function(typed: &str) -> bool {
    let name = without_location(typed);
    let has_arity = name.rsplit_once('/').is_some_and(|(_, arity)| arity.parse::<u8>().is_ok());
    let has_module = name.replace("::", "").contains(':')
        || name.contains('.') && (name.starts_with(char::is_uppercase) || name.starts_with("anonymous fn/"));
    let is_native = name.contains("+0x") || C_SUFFIXES.iter().any(|suffix| name.contains(suffix));
    has_arity || has_module && !is_native
}

impl TypedName {
    pub fn new(typed: &str) -> Self {
        let name = without_location(typed);
        Self(normalised(name.strip_prefix("fun ").unwrap_or(name)))
    }

    /// Whether this may name a function of `module`. It is a quick test, which saves reading every other module.
    pub fn may_be_in(&self, module: &str, release: u32) -> bool {
        let enclosing = self.0.strip_prefix("anonymousfn/").and_then(|rest| Some(rest.split_once("in")?.1));
        let name = enclosing.unwrap_or(&self.0).trim_start_matches(':');
        let is_prefix = |module: &str| name.strip_prefix(module).is_some_and(|rest| rest.starts_with([':', '.']));
        // A module whose name is only punctuation is normalised to nothing, and cannot be ruled out.
        module_spellings(module, release).iter().any(|module| module.is_empty() || is_prefix(module))
    }

    /// Whether this names the given function. A name without an arity matches every arity.
    pub fn matches(&self, module: &str, function: &str, arity: u8, release: u32) -> bool {
        let written = module_spellings(module, release)
            .map(|module| [':', '.'].map(|mark| format!("{module}{mark}{function}/{arity}")));
        let printed = names::function(module, function, arity.into(), release);
        let mut spellings = written.as_flattened().iter().chain([&printed]).map(|name| normalised(name));
        spellings.any(|name| name == self.0 || name.rsplit_once('/').is_some_and(|(stem, _)| stem == self.0))
    }
}

/// A module's name as its atom has it and as it is printed, such as `Elixir.Enum` and `Enum`.
fn module_spellings(atom: &str, release: u32) -> [String; 2] {
    [normalised(atom), normalised(&names::name(atom, release))]
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn finds(typed: &str, (module, function, arity): (&str, &str, u8)) -> bool {
        let name = TypedName::new(typed);
        is_erlang_function(typed) && name.may_be_in(module, 27) && name.matches(module, function, arity, 27)
    }

    #[test]
    fn names_read_as_erlang_and_elixir_write_them() {
        for typed in ["m:f/1", "'m':'f'/1", ":m.f/1", "m:f", ":m.f", "fun m:f/1", " m:f/1 (m.erl:7)"] {
            assert!(finds(typed, ("m", "f", 1)), "{typed}");
        }
        for typed in ["A.B.f?/2", "'Elixir.A.B':'f?'/2", "Elixir.A.B.f?/2", "&A.B.f?/2", "A.B.f?", "A.B:f?/2"] {
            assert!(finds(typed, ("Elixir.A.B", "f?", 2)), "{typed}");
        }
        for typed in ["anonymous fn/1 in Cart.run/2", "'Elixir.Cart':'-run/2-fun-0-'/1"] {
            assert!(finds(typed, ("Elixir.Cart", "-run/2-fun-0-", 1)), "{typed}");
        }
    }

    #[test]
    fn a_name_finds_no_other_function() {
        assert!(["m:f/2", "m:g", "mm:f/1", "f/1"].iter().all(|typed| !finds(typed, ("m", "f", 1))));
        assert!(!finds("Cart.run", ("Elixir.Cart", "-run/2-fun-0-", 1)));
        let native = ["deflate", "ZSTD_compress.part.0", "asmjit::Zone::reset()", "beam.smp+0x1a2b0", "sqlite3_*"];
        assert!(!native.into_iter().any(is_erlang_function));
    }

    proptest! {
        #[test]
        fn every_printed_name_is_accepted(
            module in "(Elixir\\.)?[a-zA-Z.:' é\n]{1,6}",
            function in "[a-zA-Z.:'\"/?( é\n]{0,6}|-run/1-(fun|lc)-0-",
            arity: u8,
        ) {
            let printed = names::function(&module, &function, arity.into(), 27);
            prop_assert!(finds(&printed, (&module, &function, arity)), "{printed}");
        }
    }
}
