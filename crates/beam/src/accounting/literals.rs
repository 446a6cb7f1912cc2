//! Persistent terms and modules. The terms of both are in *literal areas*, which no collection moves.

use super::BeamAccounting;
use super::shapes::Printer;
use crate::attach::LITERALS_START;
use crate::processes::dictionary::tuple;
use crate::references;
use crate::structures::{BOXED_TAG, Mfa, PRIMARY_TAG_MASK, RANGE_BYTES};
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Memory};
use beamsight_profile::printable;
use beamsight_runtime::accounting::{Module, PersistentTerm};
use std::ops::Range;

const MAX_SLOTS: u64 = 1 << 26;
const SLOTS_PER_READ: u64 = 4096;
const MAX_MODULE_BYTES: u64 = 1 << 31;

impl BeamAccounting {
    /// The terms in the literal area at `area`, and its off-heap list.
    fn literal_area(&self, memory: &dyn Memory, area: u64) -> Option<(Range<u64>, u64)> {
        let [off_heap, end] = memory.array(area)?;
        let terms = area.checked_add(LITERALS_START)?..end;
        (end.checked_sub(terms.start)? <= self.form.max_bytes).then_some((terms, off_heap))
    }

    /// See [`beamsight_runtime::accounting::Accounting::persistent_terms`]. A term that is replaced stays whole until every
    /// process has been searched for it.
    pub(super) fn read_persistent_terms(
        &self,
        live: &dyn Memory,
        take: &mut dyn FnMut(PersistentTerm),
    ) -> Option<(u64, u64)> {
        let (global, first_slot) = self.found.persistent_terms?;
        let table = live.word(global, 0)?;
        let slots = live.word(table, 0).filter(|&slots| slots.is_power_of_two() && slots <= MAX_SLOTS)?;
        let (mut count, mut bytes) = (0, u64::from(first_slot) + 8 * slots);
        for first in (0..slots).step_by(SLOTS_PER_READ as usize) {
            let memory = &CachedMemory::new(live);
            let start = table.wrapping_add(u64::from(first_slot) + 8 * first);
            let terms = live.words(start, SLOTS_PER_READ.min(slots - first) as usize)?;
            let read = |term: u64| {
                tuple::<2>(memory, term)?;
                let address = term.checked_sub(BOXED_TAG + LITERALS_START)?;
                let (terms, off_heap) = self.literal_area(memory, address)?;
                let binaries = references::of_list(memory, self.form, off_heap, terms.clone())?;
                Some(PersistentTerm { address, memory: terms.end - address, binaries })
            };
            for term in terms.into_iter().filter(|term| term & PRIMARY_TAG_MASK == BOXED_TAG).filter_map(read) {
                (count, bytes) = (count + 1, bytes.saturating_add(term.memory));
                take(term);
            }
        }
        Some((count, bytes))
    }

    /// See [`beamsight_runtime::accounting::Accounting::key_of`].
    pub(super) fn read_key(&self, live: &dyn Memory, term: &PersistentTerm, with_contents: bool) -> Option<String> {
        let memory = &CachedMemory::small(live);
        let [key, _] = tuple(memory, term.address + LITERALS_START + BOXED_TAG)?;
        let atom = &|term| self.atom(memory, term);
        let text = Printer { memory, has_bitstrings: self.form.has_bitstrings, with_contents, atom }.text(key);
        let is_still_there = self.literal_area(live, term.address)?.0.end - term.address == term.memory;
        is_still_there.then(|| printable(&text))
    }

    /// The addresses of each module's machine code. `None` if modules kept being loaded meanwhile.
    pub(super) fn module_ranges(&self, memory: &dyn Memory) -> Option<Vec<Range<u64>>> {
        let attempt = || {
            let ranges = self.code_index.active_ranges(memory)?;
            let words = memory.words(ranges.array, ranges.count as usize * RANGE_BYTES as usize / 8)?;
            let modules = Vec::from_iter(words.as_chunks().0.iter().map(|&[start, end]| start..end));
            let is_sound = modules.iter().all(|it| it.start <= it.end && it.end - it.start < MAX_MODULE_BYTES);
            (is_sound && self.code_index.active_ranges(memory)? == ranges).then_some(modules)
        };
        (0..3).find_map(|_| attempt())
    }

    /// See [`beamsight_runtime::accounting::Accounting::modules`].
    pub(super) fn read_modules(&self, live: &dyn Memory) -> Option<Vec<Module>> {
        let (layout, memory) = (&self.found.layout, &CachedMemory::small(live));
        let module = |range: Range<u64>| {
            let first_function =
                memory.word(range.start, layout[Field::HeaderFunctions]).filter(|it| range.contains(it))?;
            let name = self.atom(memory, Mfa::read(memory, first_function, layout[Field::CodeInfoMfa])?.module)?;
            let literals = || match memory.word(range.start, layout.get(Field::HeaderLiterals)?)? {
                0 => Some(0),
                area => self.literal_area(memory, area).map(|(terms, _)| terms.end - terms.start),
            };
            Some(Module { name: name.into(), code: range.end - range.start, literals: literals() })
        };
        Some(self.module_ranges(live)?.into_iter().filter_map(module).collect())
    }
}
