//! Reads offsets, sizes and constants from debug information.
//!
//! A *term* says what to read: `Type.member.member` is an offset, `Type` is a size, and an enumerator is its value.

use gimli::{AttributeValue, EndianSlice, LittleEndian, UnitOffset, UnitRef, constants as dw};
use object::{Architecture, Object, ObjectSection};
use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

/// No chain of typedefs and qualifiers is followed further than this.
const MAX_TYPE_CHAIN: usize = 16;

/// Why no table can be made from a file. Each message is written to follow the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not a readable ELF file: {0}")]
    Elf(#[from] object::Error),
    #[error("its debug information is damaged: {0}")]
    Dwarf(#[from] gimli::Error),
    #[error("it is for {0:?}, and the JIT is only for x86_64 and aarch64")]
    Architecture(Architecture),
    #[error("it is neither an Erlang VM with the JIT nor a Ruby")]
    NotJit,
    #[error("it has no debug information: build it with -g, and do not strip it")]
    NoDwarf,
    #[error("its debug information does not have {0}")]
    Missing(&'static str),
}

#[derive(Debug, Default)]
struct Relocations(object::read::RelocationMap);

/// Applies the relocations of an object file. Its references between debug sections are not filled in until it is
/// linked, and a probe is compiled but never linked.
impl gimli::Relocate for &Relocations {
    fn relocate_address(&self, offset: usize, value: u64) -> gimli::Result<u64> {
        Ok(self.0.relocate(offset as u64, value))
    }

    fn relocate_offset(&self, offset: usize, value: usize) -> gimli::Result<usize> {
        Ok(self.0.relocate(offset as u64, value as u64) as usize)
    }
}

type Reader<'a> = gimli::RelocateReader<EndianSlice<'a, LittleEndian>, &'a Relocations>;
type Unit<'a> = UnitRef<'a, Reader<'a>>;

/// The value of each of `terms` that the file has, from the first compilation unit that defines it.
pub(crate) fn measure(file: &object::File, terms: &[&'static str]) -> Result<HashMap<&'static str, u64>, Error> {
    file.section_by_name(".debug_info").ok_or(Error::NoDwarf)?;
    let sections = gimli::DwarfSections::load(|id| match file.section_by_name(id.name()) {
        Some(section) => Ok((section.uncompressed_data()?, Relocations(section.relocation_map().unwrap_or_default()))),
        None => Ok::<_, Error>((Cow::default(), Relocations::default())),
    })?;
    let dwarf = sections.borrow(|(data, relocations)| Reader::new(EndianSlice::new(data, LittleEndian), relocations));

    let mut wanted: BTreeSet<&str> = terms.iter().map(|term| type_name(term)).collect();
    let mut values = HashMap::new();
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()?.filter(|_| !wanted.is_empty()) {
        let unit = dwarf.unit(header)?;
        let unit = unit.unit_ref(&dwarf);
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            if ![dw::DW_TAG_typedef, dw::DW_TAG_structure_type, dw::DW_TAG_enumerator].contains(&entry.tag()) {
                continue;
            }
            let Some(name) = name(unit, entry)?.and_then(|name| wanted.get(name.as_str()).copied()) else {
                continue;
            };
            let constant = entry.attr_value(dw::DW_AT_const_value).and_then(|value| value.udata_value());
            // An enumerator's value takes the place of a type's size.
            let Some((definition, size)) =
                constant.map(|value| (entry.offset(), value)).or(definition(unit, entry.offset())?)
            else {
                continue;
            };
            wanted.remove(name);
            for &term in terms.iter().filter(|term| type_name(term) == name) {
                let value = if term == name { Some(size) } else { term_offset(unit, definition, term)? };
                if let Some(value) = value {
                    values.insert(term, value);
                }
            }
        }
    }
    Ok(values)
}

/// The type or enumerator that a term starts with.
fn type_name(term: &str) -> &str {
    term.split('.').next().unwrap_or(term)
}

fn name<'a>(unit: Unit<'a>, entry: &gimli::DebuggingInformationEntry<Reader<'a>>) -> gimli::Result<Option<String>> {
    let Some(value) = entry.attr_value(dw::DW_AT_name) else { return Ok(None) };
    Ok(Some(gimli::Reader::to_string_lossy(&unit.attr_string(value)?)?.into_owned()))
}

/// Follows typedefs and qualifiers to the definition of a type, and returns that entry with the type's size.
///
/// `None` for a mere declaration, which has no size. Also `None` for a size of 0, which is what the units of a JIT that
/// is written in Rust give to the VM's structures.
fn definition(unit: Unit, mut at: UnitOffset) -> gimli::Result<Option<(UnitOffset, u64)>> {
    for _ in 0..MAX_TYPE_CHAIN {
        let entry = unit.entry(at)?;
        if let Some(size) = entry.attr_value(dw::DW_AT_byte_size).and_then(|size| size.udata_value()) {
            return Ok((size > 0).then_some((at, size)));
        }
        let Some(AttributeValue::UnitRef(next)) = entry.attr_value(dw::DW_AT_type) else { break };
        at = next;
    }
    Ok(None)
}

/// Adds up the offsets of the members that `term` names, starting in the structure `owner`.
fn term_offset(unit: Unit, mut owner: UnitOffset, term: &str) -> gimli::Result<Option<u64>> {
    let mut total = 0;
    for wanted in term.split('.').skip(1) {
        let Some((location, member)) = member(unit, owner, wanted)? else { return Ok(None) };
        total += location;
        owner = definition(unit, member)?.map_or(member, |(definition, _)| definition);
    }
    Ok(Some(total))
}

/// The offset in bytes of one member of the structure or union `owner`, and that member's entry.
fn member(unit: Unit, owner: UnitOffset, wanted: &str) -> gimli::Result<Option<(u64, UnitOffset)>> {
    let mut tree = unit.entries_tree(Some(owner))?;
    let mut children = tree.root()?.children();
    while let Some(child) = children.next()? {
        let entry = child.entry();
        // Rust bindings add an underscore to a name that is a keyword.
        let is_wanted = |name: String| name.strip_suffix('_').unwrap_or(&name) == wanted;
        if entry.tag() == dw::DW_TAG_member && name(unit, entry)?.is_some_and(is_wanted) {
            // A union's members have no location.
            let location =
                entry.attr_value(dw::DW_AT_data_member_location).map_or(Some(0), |value| value.udata_value());
            return Ok(location.map(|location| (location, entry.offset())));
        }
    }
    Ok(None)
}
