//! The entry points of `trace`. Each decides whether there is an event, and only then starts a walk.
//!
//! User space loads the one for addresses, and the steps, as uprobes or for breakpoints: both contexts start with the registers.

use crate::memory::{self, Current};
use crate::{Words, budget, forks, maps, messages};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::{perf_event, raw_tracepoint};
use aya_ebpf::programs::{PerfEventContext, RawTracePointContext};
use aya_ebpf::{EbpfContext, helpers::bpf_get_current_pid_tgid};
use beamsight_unwinder::interface::Counter;
use beamsight_unwinder::messages::{Call, Details};
use beamsight_unwinder::probe::{Event, NO_ARGUMENT, Pending, Point, action, bucket, key};
use beamsight_unwinder::record::URGENT;
use beamsight_unwinder::registers::{AARCH64_WORDS, LINK, PROCESS, Registers, SECOND_STACK, X86_64_WORDS};
use beamsight_unwinder::{Memory, Step, WalkConfig};

/// A thread at a probe.
struct Hit {
    registers: Registers,
    arguments: [u64; 5],
    result: u64,
    /// Whether a call pushes its return address.
    pushes: bool,
}

impl Hit {
    /// By masks, since before Linux 5.12 the stack cannot be indexed.
    #[inline(always)]
    fn argument(&self, number: u64) -> u64 {
        let is = |wanted: u64| (Current::opaque((number ^ wanted).wrapping_sub(1)) as i64 >> 63) as u64;
        let [a, b, c, d, _] = self.arguments;
        a & is(0) | b & is(1) | c & is(2) | d & is(3) | 1 & is(NO_ARGUMENT)
    }
}

#[perf_event]
fn probe_x86_64(context: PerfEventContext) {
    let words = Words(context.as_ptr().cast());
    let arguments = [words.get(14), words.get(13), words.get(12), words.get(11), words.get(9)];
    at_address(&context, Hit { registers: words.x86_64(), arguments, result: words.get(10), pushes: true });
}

#[perf_event]
fn probe_aarch64(context: PerfEventContext) {
    let words = Words(context.as_ptr().cast());
    let arguments = [words.get(0), words.get(1), words.get(2), words.get(3), words.get(4)];
    at_address(&context, Hit { registers: words.aarch64(), arguments, result: words.get(0), pushes: false });
}

#[raw_tracepoint]
fn syscall_x86_64(context: RawTracePointContext) {
    at_syscall::<X86_64_WORDS>(&context, true);
}

#[raw_tracepoint]
fn syscall_aarch64(context: RawTracePointContext) {
    at_syscall::<AARCH64_WORDS>(&context, false);
}

#[inline(always)]
fn at_syscall<const WORDS: usize>(context: &RawTracePointContext, is_x86_64: bool) -> Option<()> {
    let target @ (_, config, _) = forks::config((bpf_get_current_pid_tgid() >> 32) as u32)?;
    // SAFETY: the two arguments of `sys_enter` are the registers' address and the call's number.
    let [address, number] = unsafe { context.as_ptr().cast::<[u64; 2]>().read() };
    let now = now();
    budget::charge_tracepoint(now);
    budget::open_since()?;
    let point = maps::point(key(config.serial, number))?;
    let mut copy = [Current::opaque(0); WORDS];
    memory::read_kernel(address, &mut copy).ok()?;
    let registers = if is_x86_64 { Words(copy.as_ptr()).x86_64() } else { Words(copy.as_ptr()).aarch64() };
    let event =
        Event { action: action::EVENT, function: point.function, value: 1, other: 0, message: Details::default() };
    report(context, target, &registers, now, event, 0)
}

#[inline(always)]
fn at_address(context: &PerfEventContext, mut hit: Hit) -> Option<()> {
    let id = bpf_get_current_pid_tgid();
    let (slot, config) = maps::config((id >> 32) as u32)?;
    let point = maps::point(key(config.serial, hit.registers.pc))?;
    // One reading ends a duration and dates its record, so that their difference is exactly its start.
    let now = now();
    budget::charge(point.cost_ns, now);
    let window_ns = budget::open_since()?;
    (!point.owner.is_replaced(&Current)).then_some(())?;
    let (first, second) = (hit.argument(point.arguments[0]), hit.argument(point.arguments[1]));
    let required = hit.argument(point.required);
    let mut event =
        Event { action: point.action, function: point.function, value: 0, other: 0, message: Details::default() };
    // A message passes the threshold by its referenced bytes too.
    let mut weight = 0;
    let popped = 8 * u64::from(hit.pushes);
    match point.action {
        action::EVENT if required != 0 => event.value = first.wrapping_mul(second).wrapping_mul(point.scale),
        action::MESSAGE_START | action::MESSAGE_STEP => {
            let call = Call { arguments: hit.arguments, result: hit.result, sp: hit.registers.sp };
            let outcome = messages::at(id as u32, window_ns, config, &point.site, &call)?;
            (event.value, event.other, event.message) = (outcome.copied, outcome.receiver, outcome.details);
            weight = outcome.weight;
        }
        action::ENTER => return begin(point, config, &hit, now, [id, hit.registers.sp], return_address(&hit)?),
        action::LEAVE => end(point, now, &mut event, [id, hit.registers.sp], return_address(&hit)?)?,
        action::CALL | action::CALL_BIF => {
            event.other = return_address(&hit)?;
            let place =
                if point.action == action::CALL { erlang_key(config, &hit, 0)? } else { [id, hit.registers.sp] };
            begin(point, config, &hit, now, place, event.other)?;
            // User space hears of each new caller once, and gives it a breakpoint if one is free.
            let caller = [key(config.serial, event.other), point.function];
            if let Some(count) = maps::CALLERS.get_ptr_mut(caller) {
                // SAFETY: the map is preallocated, and the value is this CPU's.
                unsafe { *count += 1 };
                return None;
            }
            maps::CALLERS.insert(caller, 1, 0).ok()?;
            event.value = u64::MAX;
        }
        action::EXIT => end(point, now, &mut event, erlang_key(config, &hit, 0)?, return_address(&hit)?)?,
        action::RETURN => end(point, now, &mut event, erlang_key(config, &hit, popped)?, hit.registers.pc)?,
        // No term has this tag. A BIF returns it to raise, or to go on later.
        action::RETURN_BIF if hit.result & 3 == 0 => {
            let (function, began_ns) = take(point, [id, hit.registers.sp - popped], hit.registers.pc)?;
            (event.action, event.function, event.value) = (action::LEAVE_BIF, function, now.wrapping_sub(began_ns));
        }
        action::CALL_ANY => return maps::PENDING.remove(erlang_key(config, &hit, popped)?).ok(),
        action::RETURN_BIF => end(point, now, &mut event, [id, hit.registers.sp - popped], hit.registers.pc)?,
        action::RUN if config.vm.beam.is_normal_scheduler::<Current>(hit.registers.sp) => {
            return begin(point, config, &hit, now, [id, 0], 0);
        }
        action::END_RUN => end(point, now, &mut event, [id, 0], 0)?,
        action::YIELD if first != 0 => {
            end(point, now, &mut event, [id, 0], 0)?;
            hit.registers.tracked[PROCESS] = first;
        }
        _ => return None,
    }
    (event.value.max(weight) >= maps::SETTINGS.get(0)?.least).then_some(())?;
    // A new caller needs its breakpoint before its call returns.
    let flags = point.flags as u32 | if event.value == u64::MAX { URGENT } else { 0 };
    report(context, (slot, config, None), &hit.registers, now, event, flags)
}

#[inline(always)]
fn return_address(hit: &Hit) -> Option<u64> {
    // At an aarch64 function's entry it is not yet signed, and at its `ret` no longer.
    if hit.pushes { Current.read_word(hit.registers.sp).ok() } else { Some(hit.registers.tracked[LINK] << 16 >> 16) }
}

/// A collection moves the stack, and keeps its depth. `popped` is what the return has taken from it.
#[inline(always)]
fn erlang_key(config: &WalkConfig, hit: &Hit, popped: u64) -> Option<[u64; 2]> {
    let process = hit.registers.tracked[PROCESS];
    let top = if hit.pushes { hit.registers.sp } else { hit.registers.tracked[SECOND_STACK] };
    let end = Current.read_word(process + config.vm.beam.structures.process_hend).ok()?;
    Some([Current.read_word(process).ok()?, key(config.serial, end.wrapping_sub(top).wrapping_add(popped))])
}

#[inline(always)]
fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
fn begin(point: &Point, config: &WalkConfig, hit: &Hit, now: u64, key: [u64; 2], return_address: u64) -> Option<()> {
    maps::tally(point.function)?.began += 1;
    let pending = Pending {
        began_ns: now,
        return_address,
        function: point.function,
        action: point.action,
        serial: config.serial,
        process: hit.registers.tracked[PROCESS],
        thread: u64::from(bpf_get_current_pid_tgid() as u32),
    };
    maps::PENDING.insert(key, pending, 0).ok()
}

/// What ends here: its function, and when it began. `None` if that was before this point or this window, since it
/// may then have ended unseen, and this be the end of something later.
#[inline(always)]
fn take(point: &Point, key: [u64; 2], return_address: u64) -> Option<(u64, u64)> {
    // SAFETY: the map is preallocated, so the value stays readable while the program runs.
    let pending = unsafe { maps::PENDING.get(key) }.filter(|pending| pending.return_address == return_address)?;
    let (function, began_ns) = (pending.function, pending.began_ns);
    maps::PENDING.remove(key).ok()?;
    (began_ns >= point.since_ns && began_ns >= budget::open_since()?).then_some((function, began_ns))
}

#[inline(always)]
fn end(point: &Point, now: u64, event: &mut Event, key: [u64; 2], return_address: u64) -> Option<()> {
    let (function, began_ns) = take(point, key, return_address)?;
    (event.function, event.value) = (function, now.wrapping_sub(began_ns));
    maps::tally(function)?.buckets[bucket::<Current>(event.value)] += 1;
    Some(())
}

#[inline(always)]
fn report(
    context: &impl EbpfContext,
    (slot, config, lineage): (u32, &WalkConfig, Option<&forks::Lineage>),
    registers: &Registers,
    now: u64,
    event: Event,
    flags: u32,
) -> Option<()> {
    maps::count(Counter::Taken);
    let id = bpf_get_current_pid_tgid();
    let (pid, thread) = ((id >> 32) as u32, id as u32);
    let walk = maps::claim_walk(thread, now)?;
    crate::introduce(walk, slot, config);
    forks::introduce(walk, pid, config, lineage);
    walk.registers = Registers {
        pc: Current::opaque(registers.pc),
        sp: Current::opaque(registers.sp),
        tracked: core::array::from_fn(
            #[inline(always)]
            |index| Current::opaque(registers.tracked[index]),
        ),
    };
    let own = &mut walk.record.header.event;
    (own.action, own.function) = (Current::opaque(event.action), Current::opaque(event.function));
    (own.value, own.other) = (Current::opaque(event.value), Current::opaque(event.other));
    own.message = messages::opaque(event.message);
    let first = walk.begin::<Current>(config, now, thread, 0);
    walk.record.header.flags = flags;
    maps::go_to(context, if event.action == action::YIELD { Step::Suspended } else { first });
    walk.owner = 0;
    None
}
