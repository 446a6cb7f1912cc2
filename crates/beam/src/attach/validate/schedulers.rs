//! The schedulers' data, and the C stack of each one's thread.

use super::processes::is_process;
use super::{Evidence, Proof, Prover, Unvalidated, pairs, words_below};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_unwinder::Span;
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::beam::{MAX_SCHEDULERS, Scheduler};
use std::collections::BTreeSet;
use std::time::Duration;

const CACHE_LINE: u64 = 64;
const HEAD_BYTES: u32 = 384;
const MAX_SIZE: u32 = 1 << 17;

/// On aarch64 the return address is at the bottom of the callee's frame.
const WORDS_BELOW: usize = 256;

/// `ErtsSchedType`
const NORMAL: u64 = 0;
const DIRTY_CPU: u64 = 1;
const DIRTY_IO: u64 = 2;

/// `ERTS_SSI_FLG_SLEEPING | ERTS_SSI_FLG_TSE_SLEEPING | ERTS_SSI_FLG_WAITING`
const ASLEEP: u64 = 13;

/// How often, a millisecond apart, to look for a running process when inferring where it is kept.
const LOOKS: usize = 100;

pub(super) fn find(evidence: &Evidence, prover: &mut Prover, normal_exit: u64) -> Proof<Vec<Scheduler>> {
    let Evidence { memory, live, globals, mappings, .. } = *evidence;
    let aligned =
        globals.iter().map(|(_, word)| word).filter(|&word| word % CACHE_LINE == 0 && mappings.is_readable(word));
    let pointers: BTreeSet<u64> = aligned.collect();

    // Each kind has an array, and numbers its schedulers from 1, in a field that the other kinds leave 0.
    let is = |data: u64, [kind_at, number_at, dirty_number_at]: [u32; 3], kind: u64, number: u64| {
        let numbers = if kind == NORMAL { [number, 0] } else { [0, number] };
        memory.number(data, kind_at, 4) == Some(kind)
            && [number_at, dirty_number_at].map(|at| memory.word(data, at)) == numbers.map(Some)
    };
    let fields = [Field::SchedulerType, Field::SchedulerNumber, Field::SchedulerDirtyNumber];
    let (identity, firsts) =
        prover.settle_together(fields, words_below(HEAD_BYTES).map(|at| [at, at + 8, at + 16]), |identity| {
            let firsts = |kind| pointers.iter().copied().filter(move |&data| is(data, identity, kind, 1));
            let (dirty_cpu, dirty_io) =
                firsts(DIRTY_CPU).find_map(|cpu| Some((cpu, firsts(DIRTY_IO).find(|&io| io > cpu)?)))?;
            Some((identity, (firsts(NORMAL).collect::<Vec<_>>(), dirty_cpu, dirty_io)))
        })?;
    let (normal_candidates, dirty_cpu, dirty_io) = firsts;

    // The dirty I/O schedulers follow the dirty CPU ones directly, so there is always a second.
    let is_second = |data| is(data, identity, DIRTY_CPU, 2) || data == dirty_io;
    let nearest =
        (HEAD_BYTES..MAX_SIZE).step_by(CACHE_LINE as usize).find(|&size| is_second(dirty_cpu + u64::from(size)));
    let size = prover.settle(Field::SchedulerSize, nearest, |size| Some(size) == nearest)?;
    let all = |first: u64, kind| -> Vec<u64> {
        let each = (0..MAX_SCHEDULERS as u64).map(|index| (first + index * u64::from(size), index + 1));
        each.take_while(|&(data, number)| is(data, identity, kind, number)).map(|(data, _)| data).collect()
    };

    // A normal scheduler's registers are on its C stack, and both libcs put the thread's descriptor above that.
    let fields = [Field::SchedulerRegisters, Field::SchedulerThread];
    let normal = prover.settle_together(
        fields,
        pairs(words_below(identity[0]), words_below(identity[0])),
        |[registers, thread]| {
            let on_own_stack = |&data: &u64| {
                let (registers, thread) = (memory.word(data, registers)?, memory.word(data, thread)?);
                // The stack's mapping may have merged with the next, into which other fields point.
                let nearest =
                    memory.words(data, identity[0] as usize / 8)?.into_iter().filter(|&word| word > registers).min()?;
                let above = registers % CACHE_LINE == 0 && thread == nearest && thread <= mappings.find(registers)?.end;
                // Just below the registers, the scheduler loop's calls to C leave their return addresses,
                // which on aarch64 may be signed.
                let below = memory.words(registers.checked_sub(8 * WORDS_BELOW as u64)?, WORDS_BELOW)?;
                (above && below.iter().any(|&word| mappings.is_jit_code(word & mappings.address_mask()))).then_some(())
            };
            normal_candidates
                .iter()
                .map(|&first| all(first, NORMAL))
                .find(|normal| normal.iter().all(|data| on_own_stack(data).is_some()))
        },
    )?;
    let dirty = [all(dirty_cpu, DIRTY_CPU), all(dirty_io, DIRTY_IO)].concat();
    let everyone = [&normal[..], &dirty].concat();
    if everyone.len() > MAX_SCHEDULERS {
        return Err(Unvalidated(format!("more than {MAX_SCHEDULERS} schedulers")));
    }

    // An idle VM shows only nulls. A table that nothing contradicts is believed.
    let layout = prover.layout.clone();
    let believed = prover.believed(Field::SchedulerProcess, &[Field::SchedulerThread, Field::SchedulerType]);
    let current = prover.settle(Field::SchedulerProcess, identity[0].checked_sub(8), |offset| {
        for _ in 0..LOOKS {
            let running: Vec<u64> =
                everyone.iter().filter_map(|&data| live.word(data, offset)).filter(|&word| word != 0).collect();
            if running.iter().any(|&process| is_process(live, &layout, normal_exit, process)) {
                return true;
            }
            if believed == Some(offset) {
                return offset < identity[0] && running.len() < everyone.len();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    });
    let current = prover.optional(Field::SchedulerProcess, current)?;

    other_work(evidence.memory, prover, &normal, &dirty)?;

    let layout = &prover.layout;
    let describe = |&data: &u64| {
        let thread = memory.word(data, layout[Field::SchedulerThread])?;
        let registers = if normal.contains(&data) { memory.word(data, layout[Field::SchedulerRegisters])? } else { 0 };
        let stack = Span { start: mappings.find(thread.checked_sub(8)?)?.start, end: thread };
        let sleep_flags =
            || memory.word(data, layout.get(Field::SchedulerSleep)?)?.checked_add(layout[Field::SleepFlags].into());
        let kind = match memory.number(data, identity[0], 4)? {
            NORMAL => flag::SCHEDULER,
            DIRTY_CPU => flag::DIRTY_SCHEDULER,
            _ => flag::DIRTY_SCHEDULER | flag::DIRTY_IO,
        };
        let current_process = current.map_or(0, |offset| data + u64::from(offset));
        Some(Scheduler {
            stack,
            current_process,
            registers,
            sleep_flags: sleep_flags().unwrap_or(0),
            kind: kind.into(),
        })
    };
    let mut schedulers: Vec<_> =
        everyone.iter().map(describe).collect::<Option<_>>().ok_or(Unvalidated("the schedulers' stacks".into()))?;
    schedulers.sort_by_key(|scheduler| scheduler.stack.end);
    // Where guard pages are not mappings of their own, neighbouring stacks share one.
    for index in 1..schedulers.len() {
        schedulers[index].stack.start = schedulers[index].stack.start.max(schedulers[index - 1].stack.end);
    }
    Ok(schedulers)
}

/// The fields that tell what a scheduler with no process is doing.
fn other_work(memory: &dyn Memory, prover: &mut Prover, normal: &[u64], dirty: &[u64]) -> Proof<()> {
    let kind = prover.layout[Field::SchedulerType];
    let fields = [Field::SchedulerSleep, Field::SleepFlags];
    prover.settle_if_shown(fields, pairs(words_below(kind), words_below(64)), |[info, flags]| {
        let own = |&data: &u64| memory.word(data, info).filter(|info| info % CACHE_LINE == 0);
        let all: Option<Vec<u64>> = dirty.iter().map(|data| memory.number(own(data)?, flags, 4)).collect();
        all.is_some_and(|all| all.contains(&ASLEEP) && all.iter().all(|&flags| flags < 256))
    })?;

    // It follows the shadow process, which dirty schedulers have and normal ones lack.
    prover.settle_if_shown([Field::SchedulerPort], words_below(128).map(|distance| [kind + distance]), |[port]| {
        let shadow = |data| port.checked_sub(8).and_then(|at| memory.word(data, at));
        let runs_none = |&data: &u64| memory.word(data, port) == Some(0);
        dirty.iter().all(|data| runs_none(data) && shadow(*data).and_then(|shadow| memory.word(shadow, 0)).is_some())
            && normal.iter().all(|&data| shadow(data) == Some(0))
    })
}
