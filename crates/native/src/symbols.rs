//! The names of a file's functions.

use crate::elf::{Elf, MAX_SECTION_BYTES};
use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian, ReadRef, elf};
use std::fmt;

/// Longer names, as C++ templates make, are left mangled and cut.
const MAX_NAME_BYTES: usize = 2048;

struct Symbol {
    start: u64,
    size: u32,
    /// Where its name is in `Symbols::strings`.
    name: u32,
}

#[derive(Default)]
pub(crate) struct Symbols {
    /// Ascending, and one for each address.
    symbols: Vec<Symbol>,
    choosers: Vec<u64>,
    /// C strings.
    strings: Vec<u8>,
}

impl Symbols {
    pub fn read<'a>(&mut self, file: &Elf<'a, impl ReadRef<'a>>) {
        for table in [file.elf_dynamic_symbol_table(), file.elf_symbol_table()] {
            let section = file.elf_section_table().section(table.string_section()).ok();
            let section = section.filter(|section| section.sh_size(LittleEndian) <= MAX_SECTION_BYTES);
            let Some(strings) = section.and_then(|section| section.data(LittleEndian, file.data()).ok()) else {
                continue;
            };
            let base = self.strings.len() as u32;
            self.strings.extend(strings);
            self.strings.push(0);
            for symbol in table.iter() {
                let is_code = matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC);
                let (name, size) = (symbol.st_name(LittleEndian), symbol.st_size(LittleEndian) as u32);
                if is_code && !symbol.is_undefined(LittleEndian) && (name as usize) < strings.len() {
                    self.choosers
                        .extend((symbol.st_type() == elf::STT_GNU_IFUNC).then(|| symbol.st_value(LittleEndian)));
                    self.symbols.push(Symbol { start: symbol.st_value(LittleEndian), size, name: base + name });
                }
            }
        }
        // Of aliases, keep the one that people know: `write`, not `__write`.
        let underscores = |symbol: &Symbol| {
            self.strings[symbol.name as usize..].iter().take(4).take_while(|&&byte| byte == b'_').count()
        };
        self.symbols.sort_by_key(|symbol| (symbol.start, symbol.size == 0, underscores(symbol)));
        self.symbols.dedup_by_key(|symbol| symbol.start);
    }

    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.symbols.iter().map(|symbol| symbol.start)
    }

    pub fn all(&self) -> impl Iterator<Item = (String, std::ops::Range<u64>)> {
        let extent = |symbol: &Symbol| symbol.start..symbol.start.saturating_add(symbol.size.into());
        self.symbols.iter().filter_map(move |symbol| Some((self.name(symbol.start)?, extent(symbol))))
    }

    /// The names of the functions that only choose the real one, at load time.
    pub fn choosers(&self) -> impl Iterator<Item = String> {
        self.choosers.iter().filter_map(|&start| self.name(start))
    }

    /// Only a symbol that covers `address` names it: in a stripped file the nearest is another function's.
    pub fn name(&self, address: u64) -> Option<String> {
        let symbol = &self.symbols[self.symbols.partition_point(|symbol| symbol.start <= address).checked_sub(1)?];
        (address - symbol.start < symbol.size.into()).then_some(())?;
        display_name(&self.strings[symbol.name as usize..])
    }
}

/// The name that a frame shows for a symbol or a DWARF function. `raw` ends at its first zero byte, if it has one.
pub(crate) fn display_name(raw: &[u8]) -> Option<String> {
    let name = raw[..raw.len().min(MAX_NAME_BYTES)].split(|&byte| byte == 0).next()?;
    (!name.is_empty()).then(|| demangle(&String::from_utf8_lossy(name)))
}

/// A mangled name refers back to its own parts, so its text can double with every few bytes.
struct Demangled(String);

impl fmt::Write for Demangled {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        (self.0.len() + text.len() <= 4 * MAX_NAME_BYTES).then(|| self.0.push_str(text)).ok_or(fmt::Error)
    }
}

fn demangle(name: &str) -> String {
    let (options, mut text) =
        (cpp_demangle::DemangleOptions::new().no_params().no_return_type(), Demangled(String::new()));
    let written = match rustc_demangle::try_demangle(name) {
        Ok(rust) => fmt::write(&mut text, format_args!("{rust:#}")).ok(),
        Err(_) if !name.starts_with("_Z") => None,
        Err(_) => {
            cpp_demangle::Symbol::new(name).ok().and_then(|cpp| cpp.structured_demangle(&mut text, &options).ok())
        }
    };
    written.map_or_else(|| name.into(), |()| text.0)
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn mangled_names_are_demangled_and_c_names_are_not() {
        assert_eq!(demangle("_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle("_ZN6asmjit10CodeHolder5resetEj"), "asmjit::CodeHolder::reset");
        assert_eq!(demangle("f"), "f");
    }

    #[test]
    fn a_name_that_doubles_without_end_stays_mangled() {
        let doubling = |steps: &str| {
            format!("_Z1fI1a1pIS0_S0_E{}Evv", String::from_iter(steps.chars().map(|it| format!("S1_IS{it}_S{it}_E"))))
        };
        assert_eq!(demangle(&doubling("2")), "f<a, p<a, a>, p<p<a, a>, p<a, a> > >");
        let endless = doubling("23456789ABCDEFGHIJKLMNOPQRSTUVWXYZ");
        assert_eq!(demangle(&endless), endless);
    }
}
