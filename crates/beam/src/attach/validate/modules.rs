//! The code index, the ranges, and the layout of a loaded module.

use super::{Evidence, Proof, Prover, Unvalidated, lines, pairs, words_below};
use crate::structures::{CODE_INDICES, CodeIndex, MAX_FUNCTIONS, MFA_BYTES, Mfa};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use std::collections::HashSet;
use std::ops::Range;

/// A VM has about 20 modules before it reads any file.
const FEWEST_MODULES: u64 = 16;
/// To check a table, and to infer one.
const MODULES_EXAMINED: [u32; 2] = [24, 256];

/// The first byte of the external term format, in which a module's attributes are kept.
const EXTERNAL_TERM: u64 = 131;

pub(super) fn code_index(evidence: &Evidence, prover: &mut Prover) -> Proof<CodeIndex> {
    let Evidence { memory, globals, mappings, own_code, .. } = *evidence;
    // Both fragments reload the index. Their other constants differ, or are not variables.
    let in_both = own_code.constants(memory, "call_light_bif_shared");
    let active = (own_code.constants(memory, "process_main").into_iter())
        .find(|address| {
            in_both.contains(address) && globals.number(*address, 0, 4).is_some_and(|index| index < CODE_INDICES)
        })
        .ok_or(Unvalidated("the code index".into()))?;

    // struct ranges: modules, n, allocated, and mid, which points among the modules.
    let is_table = |address: u64, count: u32| {
        let (array, length, allocated) =
            (globals.word(address, 0)?, globals.word(address, count)?, globals.word(address, count + 8)?);
        let middle = globals.word(address, count + 16)?.checked_sub(array)?;
        (array % 8 == 0
            && (FEWEST_MODULES..=allocated).contains(&length)
            && allocated >> 24 == 0
            && middle < 16 * allocated)
            .then_some(())
    };
    let starts: Vec<u64> = (globals.iter().filter(|&(_, word)| word >> 16 != 0))
        .filter_map(|(address, _)| [8, 16, 24].into_iter().find_map(|count| is_table(address, count)).map(|()| address))
        .collect();
    let candidates = pairs([8, 16, 24].into_iter(), words_below(72).skip(4));
    prover.settle_together([Field::RangesCount, Field::RangesSize], candidates, |[count, size]| {
        starts.iter().find_map(|&ranges| {
            (0..CODE_INDICES).try_for_each(|index| is_table(ranges + index * u64::from(size), count))?;
            let code_index = CodeIndex { active, ranges, count, size };
            let (array, _) = code_index.active_ranges(globals)?;
            let bounds = memory.words(array, 2 * FEWEST_MODULES as usize)?;
            (bounds.is_sorted() && mappings.is_jit_code(bounds[0])).then_some(code_index)
        })
    })
}

pub(super) struct Module {
    pub range: Range<u64>,
    /// The address of each function's code info, and then of the last function's end.
    pub functions: Vec<u64>,
}

/// Returns the code of some functions, each from its entry.
pub(super) fn headers(evidence: &Evidence, prover: &mut Prover, code_index: &CodeIndex) -> Proof<Vec<Range<u64>>> {
    let memory = evidence.memory;
    let (array, count) = code_index.active_ranges(evidence.globals).ok_or(Unvalidated("the ranges".into()))?;
    let spread = (0..count).step_by(count.div_ceil(MODULES_EXAMINED[usize::from(prover.infer)]).max(1) as usize);
    let ranges: Vec<_> =
        spread.filter_map(|index| CodeIndex::range(memory, array, index)).filter(|range| !range.is_empty()).collect();

    let fields = [Field::HeaderFunctionCount, Field::HeaderFunctions];
    let modules: Vec<Module> =
        prover.settle_together(fields, pairs(words_below(32), words_below(256)), |[count, functions]| {
            let read = |range: &Range<u64>| {
                let count = memory.word(range.start, count).filter(|count| (1..MAX_FUNCTIONS).contains(count))?;
                let array = range.start + u64::from(functions);
                // The first function follows the array, in OTP 25 after a few shared instructions.
                memory.word(array, 0)?.checked_sub(array + 8 * (count + 1)).filter(|&gap| gap < 512)?;
                let functions = memory.words(array, count as usize + 1)?;
                (functions.is_sorted() && functions[count as usize] <= range.end)
                    .then(|| Module { range: range.clone(), functions })
            };
            ranges.iter().map(read).collect::<Option<Vec<_>>>().filter(|modules| !modules.is_empty())
        })?;

    let mfa = prover.settle(Field::CodeInfoMfa, words_below(64), |offset| {
        modules.iter().all(|module| {
            let name = |index: usize| Mfa::read(memory, module.functions[index], offset).map(|mfa| mfa.module);
            name(0).is_some() && name(0) == name(module.functions.len() - 2)
        })
    })?;
    // The VM finds a function's MFA just before its code (`erts_code_to_codemfa`).
    let entry = u64::from(prover.settle(Field::CodeInfoSize, words_below(128), |size| size == mfa + MFA_BYTES)?);

    let header_bytes = prover.layout[Field::HeaderFunctions];
    let line_table = lines::fields(memory, prover, &modules)?;
    prover.settle(Field::HeaderMd5, words_below(header_bytes), |offset| {
        let digests = modules.iter().map(|module| {
            let address = memory.word(module.range.start, offset)?;
            (module.range.contains(&address) && module.functions.last()? <= &address)
                .then(|| memory.word(address, 0))?
        });
        // Old and current code may be alike, and one digest in 256 starts as a term does.
        let digests: HashSet<u64> = digests.collect::<Option<_>>().unwrap_or_default();
        let plausible = digests.iter().filter(|&digest| digest & 0xff != EXTERNAL_TERM && digest >> 48 != 0).count();
        Some(offset) != line_table && offset < header_bytes && 2 * plausible > modules.len()
    })?;
    Ok(modules.iter().flat_map(|module| module.functions.windows(2).map(|pair| pair[0] + entry..pair[1])).collect())
}
