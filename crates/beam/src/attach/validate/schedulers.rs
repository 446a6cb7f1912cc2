//! Finds each scheduler's `ErtsSchedulerData` and the C stack of its thread, and validates the fields of that data.
//!
//! The eBPF program tells which scheduler a thread is by its C stack, and from the data which process it runs.

use super::processes::is_process;
use super::{Validation, ValidationError, Validator, VmView, pairs, singles, words_below};
use crate::structures::Layout;
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_unwinder::Span;
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::beam::{MAX_SCHEDULERS, Scheduler};
use std::collections::BTreeSet;
use std::time::Duration;

/// A scheduler's data, its registers and its sleep info are each aligned to this many bytes.
const CACHE_LINE: u64 = 64;
/// A scheduler's type and numbers are within this many bytes of the start of its data.
const HEAD_BYTES: u32 = 384;
/// The data of one scheduler takes about 41 KiB.
const MAX_DATA_BYTES: u32 = 1 << 17;

/// How far below a scheduler's registers its C stack is searched for a return address into JIT code. On x86_64 that is
/// the first word, but on aarch64 it is at the bottom of the callee's frame.
const WORDS_BELOW_REGISTERS: usize = 256;

// The values of `ErtsSchedType`.
const NORMAL: u64 = 0;
const DIRTY_CPU: u64 = 1;
const DIRTY_IO: u64 = 2;

/// `ERTS_SSI_FLG_SLEEPING | ERTS_SSI_FLG_TSE_SLEEPING | ERTS_SSI_FLG_WAITING`
const ASLEEP: u64 = 13;

/// To infer where a scheduler keeps its process, one must be seen running. It is polled for this often.
const POLLS: usize = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The offsets of the three fields that say which scheduler some data belongs to.
///
/// Each type of scheduler has an array of data, and is numbered from 1. Normal schedulers have their number in `no` and
/// dirty ones in `dirty_no`. The other of the two fields is 0.
#[derive(Clone, Copy)]
struct IdFields {
    kind: u32,
    number: u32,
    dirty_number: u32,
}

impl IdFields {
    /// Whether `data` is that of the scheduler with this type and number.
    fn matches(self, memory: &dyn Memory, data: u64, kind: u64, number: u64) -> bool {
        let expected = if kind == NORMAL { [number, 0] } else { [0, number] };
        memory.number(data, self.kind, 4) == Some(kind)
            && [self.number, self.dirty_number].map(|offset| memory.word(data, offset)) == expected.map(Some)
    }
}

/// The addresses of the three arrays of data.
struct Arrays {
    id: IdFields,
    /// Everything that looks like the data of the first normal scheduler.
    normal_candidates: Vec<u64>,
    dirty_cpu: u64,
    dirty_io: u64,
}

/// Returns the schedulers by the ascending addresses of their C stacks.
pub(super) fn find(view: &VmView, validator: &mut Validator, normal_exit: u64) -> Validation<Vec<Scheduler>> {
    let memory = view.memory;
    let Arrays { id, normal_candidates, dirty_cpu, dirty_io } = arrays(view, validator)?;

    // The size of the data is the distance to the next. The dirty I/O schedulers directly follow the dirty CPU ones, so
    // there always is a next.
    let is_second = |data| id.matches(memory, data, DIRTY_CPU, 2) || data == dirty_io;
    let distance =
        (HEAD_BYTES..MAX_DATA_BYTES).step_by(CACHE_LINE as usize).find(|&size| is_second(dirty_cpu + u64::from(size)));
    let size = validator.field(Field::SchedulerSize, distance, |size| Some(size) == distance)?;
    let elements = |array: u64, kind| -> Vec<u64> {
        let numbered = (0..MAX_SCHEDULERS as u64).map(|index| (array + index * u64::from(size), index + 1));
        numbered.take_while(|&(data, number)| id.matches(memory, data, kind, number)).map(|(data, _)| data).collect()
    };

    let fields = [Field::SchedulerRegisters, Field::SchedulerThread];
    let normal = validator.fields(fields, pairs(words_below(id.kind), words_below(id.kind)), |offsets| {
        let mut arrays = normal_candidates.iter().map(|&array| elements(array, NORMAL));
        arrays.find(|normal| normal.iter().all(|&data| points_to_own_stack(view, data, id, offsets) == Some(true)))
    })?;
    let dirty = [elements(dirty_cpu, DIRTY_CPU), elements(dirty_io, DIRTY_IO)].concat();
    let all = [&normal[..], &dirty].concat();
    if all.len() > MAX_SCHEDULERS {
        return Err(ValidationError(format!("more than {MAX_SCHEDULERS} schedulers")));
    }

    current_process(view.live, validator, &all, normal_exit)?;
    sleep_and_port(memory, validator, &normal, &dirty)?;

    let described = all.iter().map(|&data| describe(view, &validator.layout, data, normal.contains(&data)));
    let mut schedulers: Vec<_> =
        described.collect::<Option<_>>().ok_or(ValidationError("the schedulers' stacks".into()))?;
    schedulers.sort_by_key(|scheduler| scheduler.stack.end);
    // Where guard pages are not mappings of their own, neighbouring stacks share one mapping.
    for index in 1..schedulers.len() {
        schedulers[index].stack.start = schedulers[index].stack.start.max(schedulers[index - 1].stack.end);
    }
    Ok(schedulers)
}

/// Finds the arrays among the pointers in the global variables, and validates the [`IdFields`].
fn arrays(view: &VmView, validator: &mut Validator) -> Validation<Arrays> {
    let VmView { memory, globals, mappings, .. } = *view;
    let pointers: BTreeSet<u64> = globals
        .iter()
        .map(|(_, word)| word)
        .filter(|&word| word % CACHE_LINE == 0 && mappings.is_readable(word))
        .collect();
    let fields = [Field::SchedulerType, Field::SchedulerNumber, Field::SchedulerDirtyNumber];
    let candidates = words_below(HEAD_BYTES).map(|offset| [offset, offset + 8, offset + 16]);
    validator.fields(fields, candidates, |[kind, number, dirty_number]| {
        let id = IdFields { kind, number, dirty_number };
        let arrays_of = |kind| pointers.iter().copied().filter(move |&data| id.matches(memory, data, kind, 1));
        let (dirty_cpu, dirty_io) =
            arrays_of(DIRTY_CPU).find_map(|cpu| Some((cpu, arrays_of(DIRTY_IO).find(|&io| io > cpu)?)))?;
        Some(Arrays { id, normal_candidates: arrays_of(NORMAL).collect(), dirty_cpu, dirty_io })
    })
}

/// Whether the normal scheduler at `data` has its `registers` and its thread's descriptor, `tid`, at these offsets.
///
/// Both point into the mapping of the thread's C stack, with glibc and with musl:
///
/// ```text
/// lower addresses   ... | return address into JIT code | ... | registers | ... | descriptor   higher addresses
/// ```
fn points_to_own_stack(view: &VmView, data: u64, id: IdFields, [registers, thread]: [u32; 2]) -> Option<bool> {
    let VmView { memory, mappings, .. } = *view;
    let registers = memory.word(data, registers)?;
    let thread = memory.word(data, thread)?;
    // The stack's mapping may have merged with the next one, into which other fields point. So the descriptor must be
    // the nearest of all the pointers.
    let nearest = memory.words(data, id.kind as usize / 8)?.into_iter().filter(|&word| word > registers).min()?;
    let is_in_order = registers % CACHE_LINE == 0 && thread == nearest && thread <= mappings.find(registers)?.end;
    // The scheduler loop's calls to C leave their return addresses here. On aarch64 those may be signed.
    let below = memory.words(registers.checked_sub(8 * WORDS_BELOW_REGISTERS as u64)?, WORDS_BELOW_REGISTERS)?;
    Some(is_in_order && below.iter().any(|&word| mappings.is_jit_code(word & mappings.address_mask())))
}

/// Validates the optional field `current_process`, whose only candidate is the word before the type.
///
/// In an idle VM it is null for every scheduler. The table is then trusted, unless the field is null for none.
fn current_process(live: &dyn Memory, validator: &mut Validator, all: &[u64], normal_exit: u64) -> Validation<()> {
    let layout = validator.layout.clone();
    let kind = layout[Field::SchedulerType];
    let trusted = validator.trusted_offset(Field::SchedulerProcess, &[Field::SchedulerThread, Field::SchedulerType]);
    let result = validator.field(Field::SchedulerProcess, kind.checked_sub(8), |offset| {
        for _ in 0..POLLS {
            let running: Vec<u64> =
                all.iter().filter_map(|&data| live.word(data, offset)).filter(|&word| word != 0).collect();
            if running.iter().any(|&process| is_process(live, &layout, normal_exit, process)) {
                return true;
            }
            if trusted == Some(offset) {
                return offset < kind && running.len() < all.len();
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        false
    });
    validator.optional(Field::SchedulerProcess, result)?;
    Ok(())
}

/// Validates the optional fields that tell what a scheduler with no process is doing.
fn sleep_and_port(memory: &dyn Memory, validator: &mut Validator, normal: &[u64], dirty: &[u64]) -> Validation<()> {
    // Some dirty scheduler is nearly always asleep.
    let kind = validator.layout[Field::SchedulerType];
    let fields = [Field::SchedulerSleep, Field::SleepFlags];
    validator.optional_fields(fields, pairs(words_below(kind), words_below(64)), |[info, flags]| {
        let sleep_info = |data| memory.word(data, info).filter(|info| info % CACHE_LINE == 0);
        let all: Option<Vec<u64>> = dirty.iter().map(|&data| memory.number(sleep_info(data)?, flags, 4)).collect();
        all.is_some_and(|all| all.contains(&ASLEEP) && all.iter().all(|&flags| flags < 256))
    })?;

    // `current_port` follows the pointer to the shadow process, which dirty schedulers have and normal ones lack.
    let candidates = singles(words_below(128).map(|distance| kind + distance));
    validator.optional_fields([Field::SchedulerPort], candidates, |[port]| {
        let shadow = |data| port.checked_sub(8).and_then(|offset| memory.word(data, offset));
        let has_shadow = |data| shadow(data).and_then(|shadow| memory.word(shadow, 0)).is_some();
        dirty.iter().all(|&data| memory.word(data, port) == Some(0) && has_shadow(data))
            && normal.iter().all(|&data| shadow(data) == Some(0))
    })
}

/// What the eBPF program must know of the scheduler at `data`. An address that is not known is 0.
fn describe(view: &VmView, layout: &Layout, data: u64, is_normal: bool) -> Option<Scheduler> {
    let VmView { memory, mappings, .. } = *view;
    let thread = memory.word(data, layout[Field::SchedulerThread])?;
    let registers = if is_normal { memory.word(data, layout[Field::SchedulerRegisters])? } else { 0 };
    let stack = Span { start: mappings.find(thread.checked_sub(8)?)?.start, end: thread };
    let kind = match memory.number(data, layout[Field::SchedulerType], 4)? {
        NORMAL => flag::SCHEDULER,
        DIRTY_CPU => flag::DIRTY_SCHEDULER,
        _ => flag::DIRTY_SCHEDULER | flag::DIRTY_IO,
    };
    let current_process = layout.get(Field::SchedulerProcess).map_or(0, |offset| data + u64::from(offset));
    let sleep_info = layout.get(Field::SchedulerSleep).and_then(|offset| memory.word(data, offset));
    let sleep_flags = sleep_info.and_then(|info| info.checked_add(layout[Field::SleepFlags].into())).unwrap_or(0);
    Some(Scheduler { stack, current_process, registers, sleep_flags, kind: kind.into() })
}
