//! Turns DWARF call frame information, from `.eh_frame` or `.debug_frame`, into unwind rules.

use crate::elf::{Elf, arch, bounded_range};
use crate::rule::{Place, compose};
use crate::table::TableBuilder;
use beamsight_offsets::Arch;
use beamsight_unwinder::native::{Base, Rule};
use beamsight_unwinder::registers::{DWARF_AARCH64, DWARF_X86_64, FRAME, LINK, TRACKED};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, CommonInformationEntry, EndianSlice, LittleEndian, Operation, Register,
    RegisterRule, UnwindContext, UnwindContextStorage, UnwindOffset, UnwindSection, UnwindTableRow,
};
use object::{Object, ObjectSection, ReadRef};
use std::borrow::Cow;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// A common information entry (CIE) is evaluated again for each function that refers to it, so a long one would make
/// the work quadratic. Real ones are under 64 bytes.
const MAX_CIE_BYTES: u64 = 256;
/// The code of a function beyond this many rows gets no rules.
const MAX_FUNCTION_ROWS: usize = 1 << 20;
/// One more than the longest CFA expression that is recognized, so that a longer one matches no pattern.
const MAX_EXPRESSION_OPERATIONS: usize = 10;

/// `gimli` copies this for each function, and its default has room for three times as many registers.
struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 64];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

/// Adds the rules of every function that `elf` describes to `table`.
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

/// A damaged entry loses the rules of its own function, or at worst those of the rest of the section.
fn read_section<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    data: &[u8],
    bases: &BaseAddresses,
    arch: Arch,
    table: &mut TableBuilder,
) {
    let mut context = UnwindContext::<_, Storage>::new_in();
    let mut entries = section.entries(bases);
    let mut rules = Vec::new();
    // Nearly every function has the same CIE as the one before.
    let mut last_cie: Option<CommonInformationEntry<Slice>> = None;
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        if cie_length(data, UnwindOffset::into(partial.cie_offset())).is_none_or(|length| length > MAX_CIE_BYTES) {
            continue;
        }
        let cie = |section: &S, bases: &BaseAddresses, offset: S::Offset| match &last_cie {
            Some(last) if last.offset() == UnwindOffset::into(offset) => Ok(last.clone()),
            _ => Ok(last_cie.insert(section.cie_from_offset(bases, offset)?).clone()),
        };
        let Ok(function) = partial.parse(cie) else { continue };
        let Ok(mut rows) = function.rows(section, bases, &mut context) else { continue };
        rules.clear();
        let mut end = function.initial_address();
        while rules.len() < MAX_FUNCTION_ROWS
            && let Ok(Some(row)) = rows.next_row()
        {
            // The walk stops at a signal trampoline: the code that the signal interrupted did not call the handler.
            let rule = if function.is_signal_trampoline() { None } else { rule(row, section, arch) };
            rules.push((row.start_address(), rule.unwrap_or(Rule::end(Base::Unsupported))));
            end = row.end_address();
        }
        table.add_function(function.initial_address()..end, &rules);
    }
}

/// Reads the length field of the CIE at `offset`, in the 32-bit or the 64-bit format.
fn cie_length(data: &[u8], offset: usize) -> Option<u64> {
    match data.get(offset..)?.split_first_chunk()? {
        ([0xff, 0xff, 0xff, 0xff], long) => long.first_chunk().copied().map(u64::from_le_bytes),
        (&short, _) => Some(u32::from_le_bytes(short).into()),
    }
}

/// Translates one row of the DWARF table. `None` if a [`Rule`] cannot express it.
fn rule<'a>(row: &UnwindTableRow<usize, Storage>, section: &impl UnwindSection<Slice<'a>>, arch: Arch) -> Option<Rule> {
    let (dwarf_numbers, stack_pointer) = match arch {
        Arch::X86_64 => (DWARF_X86_64, gimli::X86_64::RSP),
        Arch::Aarch64 => (DWARF_AARCH64, gimli::AArch64::SP),
    };
    let mut places = [Place::Unchanged; TRACKED];
    for (register, rule) in row.registers() {
        let Some(index) = dwarf_numbers.iter().position(|&number| number == register.0) else { continue };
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

    // The CFA can only be based on the stack pointer or the frame pointer.
    let base = |register, of_stack, of_frame| match register {
        _ if register == stack_pointer => Some(of_stack),
        _ if register == Register(dwarf_numbers[FRAME]) => Some(of_frame),
        _ => None,
    };
    let (base, offset, addend) = match row.cfa() {
        &CfaRule::RegisterAndOffset { register, offset } => (base(register, Base::Stack, Base::Frame)?, offset, 0),
        CfaRule::Expression(expression) => {
            let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
            let mut operations = expression.get(section).ok()?.operations(encoding);
            let operations: Vec<_> =
                std::iter::from_fn(|| operations.next().ok()?).take(MAX_EXPRESSION_OPERATIONS).collect();
            use Operation::*;
            match operations[..] {
                // A function that realigns its stack keeps the old stack pointer in memory.
                [RegisterOffset { register, offset, .. }, Deref { size: 8, .. }, ref rest @ ..] => {
                    let addend = match *rest {
                        [] => 0,
                        [PlusConstant { value }] => value,
                        _ => return None,
                    };
                    (base(register, Base::ThroughStack, Base::ThroughFrame)?, offset, addend)
                }
                // GNU ld's expression for a PLT: `rsp + offset + ((rip & 15 >= pushed_from) << 3)`.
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
