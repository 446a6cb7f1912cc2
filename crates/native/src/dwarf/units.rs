//! Looks addresses up in a file's loaded DWARF, one compilation unit at a time.
//!
//! An `addr2line` context parses and keeps the abbreviations and the file table of every unit that it is given, which
//! for glibc is several times the size of the DWARF. A profile touches few units, so each gets a context of its own
//! when it is first needed. Only a unit that refers to others, as after link-time optimization or `dwz`, needs a
//! context for the whole file.

use super::reader::{Meter, MeteredReader};
use super::{InlinedCall, SourcePosition};
use crate::symbols::display_name;
use beamsight_profile::{Location, printable};
use foldhash::HashMap;
use gimli::{AbbreviationsCacheStrategy, Reader, Section, constants};
use std::ops::Range;
use std::rc::Rc;

type Dwarf = gimli::Dwarf<MeteredReader>;
type Context = addr2line::Context<MeteredReader>;

/// The reads that one file may spend on passes that keep little: indexing its units and checking their entries.
const MAX_SCAN_READS: usize = 128 << 20;
/// The reads that one file may spend on what `addr2line` keeps: lines, functions and inlined calls.
const MAX_PARSE_READS: usize = 16 << 20;
/// The reads for the headers of one context's units, of which each read may keep far more memory than others do.
const MAX_HEADER_READS: usize = 2 << 20;
/// What an inlined call costs beside its attributes. `addr2line` keeps a record even of one that has none.
const READS_PER_INLINED_CALL: usize = 4;

const MAX_UNIT_RANGES: usize = 1 << 20;
/// `addr2line` recurses into nested inlined calls, so deeper entries could overflow our stack.
const MAX_ENTRY_DEPTH: isize = 256;
/// An attribute can take no bytes in an entry, so that reading it is not metered. This limits how many an entry
/// has. Real abbreviations are under 100 bytes.
const MAX_ABBREVIATION_BYTES: usize = 256;

/// Only the outermost inlined calls at an address become frames. With this many for each native frame, a stack still
/// fits a capture.
pub(super) const MAX_INLINED_CALLS: usize = 16;
/// A source file with a longer path is left unknown.
const MAX_PATH_BYTES: usize = 1024;

/// Some of the code of one compilation unit.
struct UnitRange {
    addresses: Range<u64>,
    /// Where the unit is in `.debug_info`.
    unit: Range<usize>,
}

/// What a unit's entries refer to.
#[derive(Clone, Copy, PartialEq)]
enum References {
    WithinUnit,
    AcrossUnits,
}

pub(super) struct Units {
    dwarf: Dwarf,
    meter: Rc<Meter>,
    /// Ascending by start.
    ranges: Vec<UnitRange>,
    /// A linker leaves the DWARF of the functions that it dropped, at address 0. Up to this address, those cannot be
    /// told from real code.
    dropped_code_end: u64,
    /// By the part of `.debug_info` that each was asked for. `None` if that part is damaged or over a limit.
    contexts: HashMap<Range<usize>, Option<Rc<Context>>>,
    scan_budget: usize,
    parse_budget: usize,
}

impl Units {
    /// Finds out which unit has which code. `meter` must be that of the readers of `dwarf`.
    pub fn index(dwarf: Dwarf, meter: Rc<Meter>) -> Option<Self> {
        if longest_abbreviation(dwarf.debug_abbrev.reader().bytes()) > MAX_ABBREVIATION_BYTES {
            return None;
        }
        let mut scan_budget = MAX_SCAN_READS;
        let mut ranges = Vec::new();
        let mut listed = meter.run(&mut scan_budget, || listed_ranges(&dwarf)).unwrap_or_default();
        let mut headers = dwarf.units();
        while let Some(header) = meter.run(&mut scan_budget, || headers.next().ok()?) {
            let start = header.debug_info_offset()?.0;
            let unit = start..start + header.length_including_self();
            if let Some(own) = listed.remove(&start) {
                ranges.extend(own.into_iter().map(|addresses| UnitRange { addresses, unit: unit.clone() }));
                continue;
            }
            // Damage costs only the unit that has it.
            let mut budget = MAX_HEADER_READS;
            meter.run(&mut budget, || add_ranges(&dwarf, header, unit, &mut ranges));
            scan_budget = scan_budget.checked_sub(MAX_HEADER_READS - budget)?;
        }
        ranges.sort_by_key(|range| range.addresses.start);
        let dropped = ranges.iter().take_while(|range| range.addresses.start == 0);
        let dropped_code_end = dropped.map(|range| range.addresses.end).max().unwrap_or(0);
        let contexts = HashMap::default();
        Some(Self { dwarf, meter, ranges, dropped_code_end, contexts, scan_budget, parse_budget: MAX_PARSE_READS })
    }

    /// Whether a budget has run out, after which lookups fail.
    pub fn is_exhausted(&self) -> bool {
        self.scan_budget == 0 || self.parse_budget == 0
    }

    pub fn find(&mut self, address: u64) -> Option<SourcePosition> {
        let index = self.ranges.partition_point(|range| range.addresses.start <= address).checked_sub(1)?;
        let UnitRange { addresses, unit } = &self.ranges[index];
        if !addresses.contains(&address) || address < self.dropped_code_end {
            return None;
        }
        let context = self.context(unit.clone())?;
        self.meter.run(&mut self.parse_budget, || source_position(&context, address))
    }

    /// The context for `part` of `.debug_info`, which is one unit or all of them.
    fn context(&mut self, part: Range<usize>) -> Option<Rc<Context>> {
        if let Some(known) = self.contexts.get(&part) {
            return known.clone();
        }
        let context = self.new_context(part.clone());
        self.contexts.insert(part, context.clone());
        context
    }

    fn new_context(&mut self, part: Range<usize>) -> Option<Rc<Context>> {
        let mut dwarf = self.meter.run(&mut self.scan_budget, || restrict(&self.dwarf, &part))?;
        let mut inlined_calls = 0;
        let references = self.check_entries(&dwarf, &mut inlined_calls)?;
        let whole = 0..self.dwarf.debug_info.reader().len();
        if references == References::AcrossUnits && part != whole {
            return self.context(whole);
        }
        let mut budget = MAX_HEADER_READS;
        let context = self.meter.run(&mut budget, || {
            dwarf.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
            Context::from_dwarf(dwarf).ok()
        });
        let cost = MAX_HEADER_READS - budget + inlined_calls * READS_PER_INLINED_CALL;
        self.parse_budget = self.parse_budget.saturating_sub(cost);
        context.map(Rc::new)
    }

    /// Walks all entries before `addr2line` may, and counts the inlined calls. `None` if any entry is damaged or
    /// nested too deeply.
    fn check_entries(&mut self, dwarf: &Dwarf, inlined_calls: &mut usize) -> Option<References> {
        let refers_to_any_unit = |attribute: &gimli::AttributeSpecification| {
            matches!(attribute.name(), constants::DW_AT_abstract_origin | constants::DW_AT_specification)
                && matches!(attribute.form(), constants::DW_FORM_ref_addr | constants::DW_FORM_indirect)
        };
        let mut references = References::WithinUnit;
        let mut headers = dwarf.units();
        while let Some(header) = self.meter.run(&mut self.scan_budget, || headers.next().ok())? {
            let mut budget = MAX_HEADER_READS;
            let abbreviations = self.meter.run(&mut budget, || dwarf.abbreviations(&header).ok());
            self.scan_budget = self.scan_budget.saturating_sub(MAX_HEADER_READS - budget);
            let abbreviations = abbreviations?;
            self.meter.run(&mut self.scan_budget, || {
                let mut entries = header.entries_raw(&abbreviations, None).ok()?;
                while !entries.is_empty() {
                    let Some(entry) = entries.read_abbreviation().ok()? else { continue };
                    let is_in_bounds = (0..=MAX_ENTRY_DEPTH).contains(&entries.next_depth());
                    if !is_in_bounds || !self.meter.spend(entry.attributes().len()) {
                        return None;
                    }
                    if entry.attributes().iter().any(refers_to_any_unit) {
                        references = References::AcrossUnits;
                    }
                    *inlined_calls += usize::from(entry.tag() == constants::DW_TAG_inlined_subroutine);
                    entries.skip_attributes(entry.attributes()).ok()?;
                }
                Some(())
            })?;
        }
        Some(references)
    }
}

/// An upper bound on the length of any abbreviation in `.debug_abbrev`. Two zero bytes always end one.
fn longest_abbreviation(section: &[u8]) -> usize {
    let mut longest = 0;
    let mut start = 0;
    for end in memchr::memmem::find_iter(section, &[0, 0]).chain([section.len()]) {
        longest = longest.max(end - start);
        start = end;
    }
    longest
}

/// The code of each unit that `.debug_aranges` lists, by the unit's offset. `None` if that section is damaged.
fn listed_ranges(dwarf: &Dwarf) -> Option<HashMap<usize, Vec<Range<u64>>>> {
    let (mut listed, mut count) = (HashMap::<_, Vec<_>>::default(), 0);
    let mut headers = dwarf.debug_aranges.headers();
    while let Some(header) = headers.next().ok()? {
        let own = listed.entry(header.debug_info_offset().0).or_default();
        let mut entries = header.entries();
        while let Some(entry) = entries.next().ok()? {
            own.extend(Some(entry.range().begin..entry.range().end).filter(|range| !range.is_empty()));
            count = Some(count + 1).filter(|&count| count < MAX_UNIT_RANGES)?;
        }
    }
    Some(listed)
}

/// Takes the ranges from the unit's own entry, which is slower. clang writes no `.debug_aranges`.
fn add_ranges(
    dwarf: &Dwarf,
    header: gimli::UnitHeader<MeteredReader>,
    unit: Range<usize>,
    ranges: &mut Vec<UnitRange>,
) -> Option<()> {
    let mut own = dwarf.unit_ranges(&dwarf.unit(header).ok()?).ok()?;
    while ranges.len() < MAX_UNIT_RANGES
        && let Some(range) = own.next().ok()?
    {
        if range.begin < range.end {
            ranges.push(UnitRange { addresses: range.begin..range.end, unit: unit.clone() });
        }
    }
    Some(())
}

/// The same sections, but with only `part` of `.debug_info`.
fn restrict(dwarf: &Dwarf, part: &Range<usize>) -> Option<Dwarf> {
    let mut info = dwarf.debug_info.reader().clone();
    info.skip(part.start).ok()?;
    info.truncate(part.len()).ok()?;
    Some(Dwarf {
        debug_info: info.into(),
        debug_abbrev: dwarf.debug_abbrev.clone(),
        debug_addr: dwarf.debug_addr.clone(),
        debug_line: dwarf.debug_line.clone(),
        debug_line_str: dwarf.debug_line_str.clone(),
        debug_str: dwarf.debug_str.clone(),
        debug_str_offsets: dwarf.debug_str_offsets.clone(),
        ranges: dwarf.ranges.clone(),
        ..Dwarf::default()
    })
}

fn source_position(context: &Context, address: u64) -> Option<SourcePosition> {
    // `addr2line` gives the innermost inlined function first, and the physical function last.
    let mut found = context.find_frames(address).skip_all_loads().ok()?;
    let mut frames = Vec::new();
    while let Some(frame) = found.next().ok()? {
        frames.push(frame);
    }
    // With no entry for the function, as with split DWARF, the line may be that of a function inlined into it.
    let physical = frames.pop().filter(|frame| frame.dw_die_offset.is_some())?;
    // A name may be in a supplementary file, which is not read. The calls before it, and their lines, are still right.
    let inlined = frames.iter().rev().take(MAX_INLINED_CALLS).map_while(|frame| {
        let name = display_name(frame.function.as_ref()?.name.bytes())?;
        Some(InlinedCall { name, location: location(frame) })
    });
    Some(SourcePosition { location: location(&physical), inlined: inlined.collect() })
}

fn location(frame: &addr2line::Frame<MeteredReader>) -> Option<Location> {
    let location = frame.location.as_ref()?;
    let file = location.file.filter(|file| !file.is_empty() && file.len() <= MAX_PATH_BYTES)?;
    Some(Location { file: printable(file).into(), line: location.line.unwrap_or(0) })
}
