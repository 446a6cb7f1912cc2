//! Turns DWARF call frame information, from `.eh_frame` or `.debug_frame`, into unwind rules.

use crate::elf::{Elf, arch, bounded_range};
use crate::table::TableBuilder;
use beamsight_offsets::Arch;
use beamsight_unwinder::native::{Base, LOST, MAX_SPAN_WORDS, Rule, UNCHANGED};
use beamsight_unwinder::registers::{DWARF_AARCH64, DWARF_X86_64, FRAME, LINK, TRACKED};
use gimli::{BaseAddresses, CfaRule, CieOrFde, EndianSlice, LittleEndian, Operation, Register, RegisterRule};
use gimli::{UnwindContext, UnwindOffset, UnwindSection, UnwindTableRow};
use object::{Object, ObjectSection, ReadRef};
use std::borrow::Cow;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// A common entry, or CIE, is run again for each function that names it. Real ones are under 64 bytes.
const MAX_COMMON_BYTES: u64 = 256;
/// A function ends here, for want of rules.
const MAX_FUNCTION_ROWS: usize = 1 << 20;

pub(crate) fn read<'a>(elf: &Elf<'a, impl ReadRef<'a>>, table: &mut TableBuilder) {
    let arch = arch(elf);
    let vendor = if arch == Arch::Aarch64 { gimli::Vendor::AArch64 } else { gimli::Vendor::Default };
    let section = |name| -> Option<(u64, Cow<[u8]>)> {
        let section = elf.section_by_name(name)?;
        bounded_range(&section)?;
        Some((section.address(), section.uncompressed_data().ok()?))
    };
    if let Some((address, data)) = section(".eh_frame") {
        let mut frames = gimli::EhFrame::new(&data, LittleEndian);
        frames.set_address_size(8);
        frames.set_vendor(vendor);
        read_section(&frames, &data, &BaseAddresses::default().set_eh_frame(address), arch, table);
    }
    if let Some((_, data)) = section(".debug_frame") {
        let mut frames = gimli::DebugFrame::new(&data, LittleEndian);
        frames.set_address_size(8);
        frames.set_vendor(vendor);
        read_section(&frames, &data, &BaseAddresses::default(), arch, table);
    }
}

/// Damage costs the function that has it, or at worst the rest of the section.
fn read_section<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    data: &[u8],
    bases: &BaseAddresses,
    arch: Arch,
    table: &mut TableBuilder,
) {
    let mut context = UnwindContext::new();
    let mut entries = section.entries(bases);
    let mut rules = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let is_short =
            common_length(data, UnwindOffset::into(partial.cie_offset())).is_some_and(|it| it <= MAX_COMMON_BYTES);
        let Some(Ok(function)) = is_short.then(|| partial.parse(S::cie_from_offset)) else { continue };
        let Ok(mut rows) = function.rows(section, bases, &mut context) else { continue };
        rules.clear();
        let mut end = function.initial_address();
        while rules.len() < MAX_FUNCTION_ROWS
            && let Ok(Some(row)) = rows.next_row()
        {
            // What a signal interrupted was not a call, so it is no caller.
            let rule = if function.is_signal_trampoline() { None } else { rule(row, section, arch) };
            rules.push((row.start_address(), rule.unwrap_or(Rule::end(Base::Unsupported))));
            end = row.end_address();
        }
        table.add_function(function.initial_address()..end, &rules);
    }
}

fn common_length(data: &[u8], offset: usize) -> Option<u64> {
    match data.get(offset..)?.split_first_chunk()? {
        ([0xff, 0xff, 0xff, 0xff], long) => long.first_chunk().copied().map(u64::from_le_bytes),
        (&short, _) => Some(u32::from_le_bytes(short).into()),
    }
}

fn rule<'a>(row: &UnwindTableRow<usize>, section: &impl UnwindSection<Slice<'a>>, arch: Arch) -> Option<Rule> {
    let (numbers, stack_pointer) = match arch {
        Arch::X86_64 => (DWARF_X86_64, gimli::X86_64::RSP),
        Arch::Aarch64 => (DWARF_AARCH64, gimli::AArch64::SP),
    };
    let mut places = [Place::Unchanged; TRACKED];
    for (register, rule) in row.registers() {
        let Some(index) = numbers.iter().position(|&number| number == register.0) else { continue };
        places[index] = match *rule {
            RegisterRule::Undefined if index == LINK => return Some(Rule::end(Base::Root)),
            RegisterRule::SameValue => Place::Unchanged,
            RegisterRule::Offset(offset) => Place::At(offset),
            _ => Place::Lost,
        };
    }
    // Only aarch64 can leave a return address in its register.
    if places[LINK] == Place::Lost || (places[LINK] == Place::Unchanged && arch == Arch::X86_64) {
        return None;
    }

    let base = |register, of_stack, of_frame| {
        [(stack_pointer, of_stack), (Register(numbers[FRAME]), of_frame)]
            .into_iter()
            .find(|(known, _)| *known == register)
    };
    let (base, offset, addend) = match row.cfa() {
        &CfaRule::RegisterAndOffset { register, offset } => (base(register, Base::Stack, Base::Frame)?.1, offset, 0),
        CfaRule::Expression(expression) => {
            let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
            let mut operations = expression.get(section).ok()?.operations(encoding);
            let operations: Vec<_> = std::iter::from_fn(|| operations.next().ok()?).take(10).collect();
            use Operation::*;
            match operations[..] {
                [RegisterOffset { register, offset, .. }, Deref { size: 8, .. }, ref rest @ ..] => {
                    let addend = match *rest {
                        [] => 0,
                        [PlusConstant { value }] => value,
                        _ => return None,
                    };
                    (base(register, Base::ThroughStack, Base::ThroughFrame)?.1, offset, addend)
                }
                [
                    RegisterOffset { register: gimli::X86_64::RSP, offset, .. },
                    RegisterOffset { register: gimli::X86_64::RA, offset: 0, .. },
                    UnsignedConstant { value: 15 },
                    And,
                    UnsignedConstant { value: pushed_from },
                    Ge,
                    UnsignedConstant { value: 3 },
                    Shl,
                    Plus,
                ] => (Base::Plt, offset, pushed_from),
                _ => return None,
            }
        }
    };
    compose(base, offset, addend.try_into().ok()?, places)
}

/// Where a frame has its caller's value of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Unchanged,
    /// Bytes from the canonical frame address.
    At(i64),
    Lost,
}

/// `None` if the numbers do not fit a rule.
pub(crate) fn compose(base: Base, offset: i64, addend: u8, places: [Place; TRACKED]) -> Option<Rule> {
    let mut rule = Rule { offset: offset.try_into().ok()?, addend, ..Rule::end(base) };
    let offsets = places.iter().filter_map(|place| if let Place::At(offset) = *place { Some(offset) } else { None });
    let lowest = offsets.min().unwrap_or(0);
    rule.span_start = (lowest / 8).try_into().ok()?;
    for (place, saved) in places.into_iter().zip(&mut rule.saved) {
        *saved = match place {
            Place::Unchanged => UNCHANGED,
            Place::Lost => LOST,
            Place::At(offset) => {
                let word = u8::try_from(offset.checked_sub(lowest)? / 8).ok();
                let word = word.filter(|&word| word < MAX_SPAN_WORDS && offset % 8 == 0)?;
                rule.span_words = rule.span_words.max(word + 1);
                word
            }
        };
    }
    Some(rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_whose_common_entry_is_long_is_left_out() {
        let covered = |nops: usize| {
            // Version 1, no augmentation, factors 1 and -8, and the return address in column 16.
            let common = [&[0xff, 0xff, 0xff, 0xff, 1, 0, 1, 0x78, 16][..], &vec![0; nops]].concat();
            let function = [&[0; 4][..], &0x1000u64.to_le_bytes(), &32u64.to_le_bytes()].concat();
            let data = [common, function].map(|it| [&(it.len() as u32).to_le_bytes()[..], &it].concat()).concat();
            let (frames, mut table) = (gimli::DebugFrame::new(&data, LittleEndian), TableBuilder::new(0x1000..0x2000));
            read_section(&frames, &data, &BaseAddresses::default(), Arch::X86_64, &mut table);
            table.bytes_covered()
        };
        assert_eq!([247, 248].map(covered), [32, 0]);
    }
}
