//! Finds the code index and the ranges of the loaded modules, and validates the layout of a module.

use super::{Validation, ValidationError, Validator, VmView, lines, pairs, words_below};
use crate::structures::{CODE_INDICES, CodeIndex, MAX_FUNCTIONS, MAX_MODULES, MFA_BYTES, Mfa, RANGE_BYTES, Ranges};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use std::collections::HashSet;
use std::ops::Range;

/// A VM has about 20 modules before it reads any file.
const FEWEST_MODULES: u64 = 16;
/// How many modules are examined. To infer takes more, since every wrong candidate must fail on one of them.
const MODULES_TO_CHECK: u32 = 24;
const MODULES_TO_INFER: u32 = 256;

/// The candidates for the distance from `modules` to `n` in a `struct ranges`.
const COUNT_OFFSETS: [u32; 3] = [8, 16, 24];

/// The first function directly follows a header's array of functions, or in OTP 25, a few shared instructions do.
const MAX_GAP_AFTER_HEADER: u64 = 512;

/// The first byte of the external term format, in which a module's attributes are kept.
const EXTERNAL_TERM: u64 = 131;

/// Finds the globals `the_active_code_index` and `r`, which is an array of one `struct ranges` for each code index.
pub(super) fn code_index(view: &VmView, validator: &mut Validator) -> Validation<CodeIndex> {
    let VmView { memory, globals, mappings, global_code, .. } = *view;
    // These two fragments both reload the index. Their other constants differ, or are not the addresses of variables.
    let in_bif_fragment = global_code.constants(memory, "call_light_bif_shared");
    let is_index = |address: &u64| {
        in_bif_fragment.contains(address) && globals.number(*address, 0, 4).is_some_and(|index| index < CODE_INDICES)
    };
    let active = global_code.constants(memory, "process_main").into_iter().find(is_index);
    let active = active.ok_or(ValidationError("the code index".into()))?;

    // A `struct ranges` has the array `modules`, its length `n`, its capacity, and `mid`, which points into the array.
    let is_ranges = |address: u64, count_offset: u32| {
        let fits = || {
            let array = globals.word(address, 0)?;
            let length = globals.word(address, count_offset)?;
            let capacity = globals.word(address, count_offset + 8)?;
            let middle = globals.word(address, count_offset + 16)?.checked_sub(array)?;
            let has_plausible_size = (FEWEST_MODULES..=capacity).contains(&length) && capacity < MAX_MODULES;
            Some(array % 8 == 0 && has_plausible_size && middle < RANGE_BYTES * capacity)
        };
        fits() == Some(true)
    };
    let starts: Vec<u64> = globals
        .iter()
        .filter(|&(address, word)| word >> 16 != 0 && COUNT_OFFSETS.iter().any(|&count| is_ranges(address, count)))
        .map(|(address, _)| address)
        .collect();
    let candidates = pairs(COUNT_OFFSETS.into_iter(), words_below(72).skip(4));
    validator.fields([Field::RangesCount, Field::RangesSize], candidates, |[count, size]| {
        starts.iter().find_map(|&ranges| {
            if !(0..CODE_INDICES).all(|index| is_ranges(ranges + index * u64::from(size), count)) {
                return None;
            }
            // Other globals have that shape too. Only these lead to ascending addresses in JIT code.
            let code_index = CodeIndex { active, ranges, count, size };
            let bounds = memory.words(code_index.active_ranges(globals)?.array, 2 * FEWEST_MODULES as usize)?;
            (bounds.is_sorted() && mappings.is_jit_code(bounds[0])).then_some(code_index)
        })
    })
}

/// One of the modules that the tests examine.
pub(super) struct Module {
    pub range: Range<u64>,
    /// The address of each function's code info, and then of the last function's end.
    pub functions: Vec<u64>,
}

/// Validates the fields of a module's header, of a code info and of a line table.
///
/// Returns the code of each function of the modules that it examined, from the function's entry.
pub(super) fn headers(view: &VmView, validator: &mut Validator, code_index: &CodeIndex) -> Validation<Vec<Range<u64>>> {
    let memory = view.memory;
    let Ranges { array, count } = code_index.active_ranges(view.globals).ok_or(ValidationError("the ranges".into()))?;
    let wanted = if validator.infer { MODULES_TO_INFER } else { MODULES_TO_CHECK };
    let ranges: Vec<_> = (0..count)
        .step_by(count.div_ceil(wanted).max(1) as usize)
        .filter_map(|index| CodeIndex::range(memory, array, index))
        // A purged module's range is empty.
        .filter(|range| !range.is_empty())
        .collect();

    let fields = [Field::HeaderFunctionCount, Field::HeaderFunctions];
    let modules = validator.fields(fields, pairs(words_below(32), words_below(256)), |offsets| {
        let modules: Vec<Module> =
            ranges.iter().map(|range| read_module(memory, range, offsets)).collect::<Option<_>>()?;
        (!modules.is_empty()).then_some(modules)
    })?;

    // A module's first and last functions must name the same module.
    let mfa = validator.field(Field::CodeInfoMfa, words_below(64), |offset| {
        modules.iter().all(|module| {
            let name = |index: usize| Mfa::read(memory, module.functions[index], offset).map(|mfa| mfa.module);
            name(0).is_some() && name(0) == name(module.functions.len() - 2)
        })
    })?;
    // The MFA is the last field, because the VM finds it just before a function's code (`erts_code_to_codemfa`).
    let code_info_bytes =
        u64::from(validator.field(Field::CodeInfoSize, words_below(128), |size| size == mfa + MFA_BYTES)?);

    let line_table = lines::fields(memory, validator, &modules)?;
    md5(memory, validator, &modules, line_table)?;
    let code = |bounds: &[u64]| bounds[0] + code_info_bytes..bounds[1];
    Ok(modules.iter().flat_map(|module| module.functions.windows(2).map(code)).collect())
}

/// The module in `range`, if its header has the number of functions and the array of them at these offsets.
fn read_module(memory: &dyn Memory, range: &Range<u64>, [count, functions]: [u32; 2]) -> Option<Module> {
    let count = memory.word(range.start, count).filter(|count| (1..MAX_FUNCTIONS).contains(count))?;
    let array = range.start + u64::from(functions);
    let gap = memory.word(array, 0)?.checked_sub(array + 8 * (count + 1))?;
    if gap >= MAX_GAP_AFTER_HEADER {
        return None;
    }
    let functions = memory.words(array, count as usize + 1)?;
    (functions.is_sorted() && functions[count as usize] <= range.end)
        .then(|| Module { range: range.clone(), functions })
}

/// Validates the header's pointer to the MD5: it points past the module's code, to bytes that look random. The line
/// table, whose offset in the header is `line_table`, and the attributes are past the code too.
fn md5(memory: &dyn Memory, validator: &mut Validator, modules: &[Module], line_table: Option<u32>) -> Validation<u32> {
    let header_bytes = validator.layout[Field::HeaderFunctions];
    validator.field(Field::HeaderMd5, words_below(header_bytes), |offset| {
        let first_words = modules.iter().map(|module| {
            let address = memory.word(module.range.start, offset)?;
            let is_past_code = module.range.contains(&address) && *module.functions.last()? <= address;
            if is_past_code { memory.word(address, 0) } else { None }
        });
        // Only a majority need be distinct and look random: a module's old and current code may be alike, and one MD5
        // in 256 starts as an external term does.
        let distinct: HashSet<u64> = first_words.collect::<Option<_>>().unwrap_or_default();
        let plausible = distinct.iter().filter(|&word| word & 0xff != EXTERNAL_TERM && word >> 48 != 0).count();
        Some(offset) != line_table && offset < header_bytes && 2 * plausible > modules.len()
    })
}
