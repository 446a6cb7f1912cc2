//! The names of a file's functions, from its ELF symbol tables, demangled on demand.

use crate::elf::{Elf, MAX_SECTION_BYTES};
use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian, ReadRef, elf};
use std::fmt;
use std::ops::Range;

/// Longer names, as C++ templates make, are left mangled and cut.
const MAX_NAME_BYTES: usize = 2048;
/// A name whose demangled form is longer is left mangled.
const MAX_DEMANGLED_BYTES: usize = 4 * MAX_NAME_BYTES;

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
    /// The addresses of the `STT_GNU_IFUNC` symbols.
    ifunc_resolvers: Vec<u64>,
    /// Copies of the file's string tables, in which each name ends with a zero byte.
    strings: Vec<u8>,
}

impl Symbols {
    /// Adds the functions in both symbol tables of `file`. It is called for the mapped file and for its debug file.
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
                let name = symbol.st_name(LittleEndian);
                if is_code && !symbol.is_undefined(LittleEndian) && (name as usize) < strings.len() {
                    let start = symbol.st_value(LittleEndian);
                    if symbol.st_type() == elf::STT_GNU_IFUNC {
                        self.ifunc_resolvers.push(start);
                    }
                    self.symbols.push(Symbol { start, size: symbol.st_size(LittleEndian) as u32, name: base + name });
                }
            }
        }
        // Of several names for one address, keep the one that people know: `write`, not `__write`.
        let underscores = |symbol: &Symbol| {
            self.strings[symbol.name as usize..].iter().take(4).take_while(|&&byte| byte == b'_').count()
        };
        let rank = |symbol: &Symbol| (symbol.size == 0, underscores(symbol));
        self.symbols.sort_by(|one, other| one.start.cmp(&other.start).then_with(|| rank(one).cmp(&rank(other))));
        self.symbols.dedup_by_key(|symbol| symbol.start);
    }

    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.symbols.iter().map(|symbol| symbol.start)
    }

    /// Every named function, with its addresses.
    pub fn all(&self) -> impl Iterator<Item = (String, Range<u64>)> {
        let extent = |symbol: &Symbol| symbol.start..symbol.start.saturating_add(symbol.size.into());
        self.symbols.iter().filter_map(move |symbol| Some((self.name(symbol.start)?, extent(symbol))))
    }

    /// The names of the indirect functions, such as `memcpy`. The code at such a symbol is a resolver, which runs once
    /// at load time to choose an implementation.
    pub fn ifunc_names(&self) -> impl Iterator<Item = String> {
        self.ifunc_resolvers.iter().filter_map(|&start| self.name(start))
    }

    /// The name of the symbol that covers `address`. The nearest symbol will not do: in a stripped file it is often
    /// another function's.
    pub fn name(&self, address: u64) -> Option<String> {
        let symbol = &self.symbols[self.symbols.partition_point(|symbol| symbol.start <= address).checked_sub(1)?];
        if address - symbol.start >= symbol.size.into() {
            return None;
        }
        display_name(&self.strings[symbol.name as usize..])
    }
}

/// The name that a frame shows for a symbol or a DWARF function. `raw` ends at its first zero byte, if it has one.
pub(crate) fn display_name(raw: &[u8]) -> Option<String> {
    let name = raw[..raw.len().min(MAX_NAME_BYTES)].split(|&byte| byte == 0).next()?;
    (!name.is_empty()).then(|| demangle(&String::from_utf8_lossy(name)))
}

/// A string that refuses to grow past [`MAX_DEMANGLED_BYTES`]. A mangled name can refer back to its own parts, so its
/// demangled text can double with every few bytes.
struct BoundedText(String);

impl fmt::Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED_BYTES {
            return Err(fmt::Error);
        }
        self.0.push_str(text);
        Ok(())
    }
}

/// Demangles a Rust or C++ name, without its hash, parameters or return type. Any other name is returned as it is.
fn demangle(name: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let mut text = BoundedText(String::new());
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
