//! The entry points of `trace`. Each decides whether there is an event to report, and only then starts a walk.
//!
//! User space loads the `probe_` program and the steps either as uprobe programs, or as perf event programs for
//! hardware breakpoints. The same code serves both, since both contexts start with the registers.

use crate::memory::{self, CurrentTask};
use crate::{PtRegs, budget, forks, maps, messages};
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

/// The state of a thread that has hit a probe.
struct Hit {
    registers: Registers,
    /// The first five arguments, by the C calling convention.
    arguments: [u64; 5],
    /// The register in which a C function returns its result.
    result: u64,
    /// Whether a call pushes its return address, as on x86_64. On aarch64 it goes in the link register.
    pushes_return: bool,
}

impl Hit {
    /// The argument with this number, or 1 for [`NO_ARGUMENT`].
    ///
    /// Before Linux 5.12 the verifier refuses a variable index into the stack, where `self` is. So each argument is
    /// ANDed with a mask that is all ones only if its number is the wanted one.
    #[inline(always)]
    fn argument(&self, number: u64) -> u64 {
        let is = |wanted: u64| (CurrentTask::opaque((number ^ wanted).wrapping_sub(1)) as i64 >> 63) as u64;
        let [a, b, c, d, _] = self.arguments;
        a & is(0) | b & is(1) | c & is(2) | d & is(3) | 1 & is(NO_ARGUMENT)
    }
}

/// Runs at a probed address. The indices are those of rdi, rsi, rdx, rcx, r8 and rax in `struct pt_regs`.
#[perf_event]
fn probe_x86_64(context: PerfEventContext) {
    let words = PtRegs(context.as_ptr().cast());
    let arguments = [words.get(14), words.get(13), words.get(12), words.get(11), words.get(9)];
    at_address(&context, Hit { registers: words.x86_64(), arguments, result: words.get(10), pushes_return: true });
}

#[perf_event]
fn probe_aarch64(context: PerfEventContext) {
    let words = PtRegs(context.as_ptr().cast());
    let arguments = [words.get(0), words.get(1), words.get(2), words.get(3), words.get(4)];
    at_address(&context, Hit { registers: words.aarch64(), arguments, result: words.get(0), pushes_return: false });
}

/// On `sys_enter`, so it runs for every system call on the machine.
#[raw_tracepoint]
fn syscall_x86_64(context: RawTracePointContext) {
    at_syscall::<X86_64_WORDS>(&context, true);
}

#[raw_tracepoint]
fn syscall_aarch64(context: RawTracePointContext) {
    at_syscall::<AARCH64_WORDS>(&context, false);
}

/// Reports the system call if a target made it, and there is a point for its number.
#[inline(always)]
fn at_syscall<const WORDS: usize>(context: &RawTracePointContext, is_x86_64: bool) -> Option<()> {
    let target @ (_, config, _) = forks::config((bpf_get_current_pid_tgid() >> 32) as u32)?;
    // SAFETY: the two arguments of `sys_enter` are the registers' address and the call's number.
    let [address, number] = unsafe { context.as_ptr().cast::<[u64; 2]>().read() };
    let now = now();
    budget::charge_tracepoint(now);
    budget::open_since()?;
    let point = maps::point(key(config.serial, number))?;
    let mut copy = [CurrentTask::opaque(0); WORDS];
    memory::read_kernel(address, &mut copy).ok()?;
    let registers = if is_x86_64 { PtRegs(copy.as_ptr()).x86_64() } else { PtRegs(copy.as_ptr()).aarch64() };
    let event =
        Event { action: action::EVENT, function: point.function, value: 1, other: 0, message: Details::default() };
    report(context, target, &registers, now, event, 0)
}

/// Carries out the [`action`] of the point at the hit's address, and reports the event if it reaches the threshold.
#[inline(always)]
fn at_address(context: &PerfEventContext, mut hit: Hit) -> Option<()> {
    let id = bpf_get_current_pid_tgid();
    let (slot, config) = maps::config((id >> 32) as u32)?;
    let point = maps::point(key(config.serial, hit.registers.pc))?;
    // The clock is read once, both to end a duration and to date its record. So the record's time minus the duration is
    // exactly when the call began.
    let now = now();
    budget::charge(point.cost_ns, now);
    let window_ns = budget::open_since()?;
    (!point.owner.is_replaced(&CurrentTask)).then_some(())?;
    let (first, second) = (hit.argument(point.arguments[0]), hit.argument(point.arguments[1]));
    let required = hit.argument(point.required);
    let mut event =
        Event { action: point.action, function: point.function, value: 0, other: 0, message: Details::default() };
    // A message also reaches the threshold if its referenced bytes do. This is the larger of its sizes.
    let mut weight = 0;
    // How many bytes a return takes off the stack.
    let popped = 8 * u64::from(hit.pushes_return);
    match point.action {
        action::EVENT if required != 0 => event.value = first.wrapping_mul(second).wrapping_mul(point.scale),
        action::MESSAGE_START | action::MESSAGE_STEP => {
            let call = Call { arguments: hit.arguments, result: hit.result, sp: hit.registers.sp };
            let outcome = messages::on_hit(id as u32, window_ns, config, &point.site, &call)?;
            (event.value, event.other, event.message) = (outcome.copied, outcome.receiver, outcome.details);
            weight = outcome.weight;
        }
        action::ENTER => return begin_call(point, config, &hit, now, [id, hit.registers.sp], return_address(&hit)?),
        action::LEAVE => end_call(point, now, &mut event, [id, hit.registers.sp], return_address(&hit)?)?,
        action::CALL | action::CALL_BIF => {
            event.other = return_address(&hit)?;
            let call_key =
                if point.action == action::CALL { erlang_key(config, &hit, 0)? } else { [id, hit.registers.sp] };
            begin_call(point, config, &hit, now, call_key, event.other)?;
            // Only the first call from each caller is reported, so that user space can set a breakpoint where it
            // returns to, if one is free. Later calls are counted.
            let caller = [key(config.serial, event.other), point.function];
            if let Some(count) = maps::CALLERS.get_ptr_mut(caller) {
                // SAFETY: the map is preallocated, and the value is this CPU's.
                unsafe { *count += 1 };
                return None;
            }
            maps::CALLERS.insert(caller, 1, 0).ok()?;
            event.value = u64::MAX;
        }
        action::EXIT => end_call(point, now, &mut event, erlang_key(config, &hit, 0)?, return_address(&hit)?)?,
        action::RETURN => end_call(point, now, &mut event, erlang_key(config, &hit, popped)?, hit.registers.pc)?,
        // No term has the tag 0. A BIF returns such a value in order to raise, or to continue later.
        action::RETURN_BIF if hit.result & 3 == 0 => {
            let (function, began_ns) = take_pending(point, [id, hit.registers.sp - popped], hit.registers.pc)?;
            (event.action, event.function, event.value) = (action::LEAVE_BIF, function, now.wrapping_sub(began_ns));
        }
        action::CALL_ANY => return maps::PENDING.remove(erlang_key(config, &hit, popped)?).ok(),
        action::RETURN_BIF => end_call(point, now, &mut event, [id, hit.registers.sp - popped], hit.registers.pc)?,
        action::RUN if config.vm.beam.is_normal_scheduler::<CurrentTask>(hit.registers.sp) => {
            return begin_call(point, config, &hit, now, [id, 0], 0);
        }
        action::END_RUN => end_call(point, now, &mut event, [id, 0], 0)?,
        action::YIELD if first != 0 => {
            end_call(point, now, &mut event, [id, 0], 0)?;
            hit.registers.tracked[PROCESS] = first;
        }
        _ => return None,
    }
    (event.value.max(weight) >= maps::SETTINGS.get(0)?.least).then_some(())?;
    // A new caller needs its breakpoint before its call returns.
    let flags = point.flags as u32 | if event.value == u64::MAX { URGENT } else { 0 };
    report(context, (slot, config, None), &hit.registers, now, event, flags)
}

/// The return address of the function at whose entry or exit the probe is.
#[inline(always)]
fn return_address(hit: &Hit) -> Option<u64> {
    // On aarch64, pointer authentication has not yet signed the address at a function's entry, and has removed the
    // signature by its `ret`.
    if hit.pushes_return {
        CurrentTask.read_word(hit.registers.sp).ok()
    } else {
        Some(hit.registers.tracked[LINK] << 16 >> 16)
    }
}

/// The key in `PENDING` of an Erlang call: the process's pid, and the depth of its stack. The stack pointer would not
/// do, since a collection moves the stack. `popped` is how many bytes a return has already taken off the stack.
#[inline(always)]
fn erlang_key(config: &WalkConfig, hit: &Hit, popped: u64) -> Option<[u64; 2]> {
    let process = hit.registers.tracked[PROCESS];
    let top = if hit.pushes_return { hit.registers.sp } else { hit.registers.tracked[SECOND_STACK] };
    let end = CurrentTask.read_word(process + config.vm.beam.structures.process_hend).ok()?;
    Some([CurrentTask.read_word(process).ok()?, key(config.serial, end.wrapping_sub(top).wrapping_add(popped))])
}

#[inline(always)]
fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_ktime_get_ns() }
}

/// Notes that a call begins, under `key` in `PENDING`.
#[inline(always)]
fn begin_call(
    point: &Point,
    config: &WalkConfig,
    hit: &Hit,
    now: u64,
    key: [u64; 2],
    return_address: u64,
) -> Option<()> {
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

/// Removes the pending call that ends here, and returns its function and the time at which it began.
///
/// `None` if it began before this point was set, or before the present window. It may then have ended unseen, and this
/// hit may be the end of a later call.
#[inline(always)]
fn take_pending(point: &Point, key: [u64; 2], return_address: u64) -> Option<(u64, u64)> {
    // SAFETY: the map is preallocated, so the value stays readable while the program runs.
    let pending = unsafe { maps::PENDING.get(key) }.filter(|pending| pending.return_address == return_address)?;
    let (function, began_ns) = (pending.function, pending.began_ns);
    maps::PENDING.remove(key).ok()?;
    (began_ns >= point.since_ns && began_ns >= budget::open_since()?).then_some((function, began_ns))
}

/// Ends a pending call, and puts its duration in `event` and in its function's histogram.
#[inline(always)]
fn end_call(point: &Point, now: u64, event: &mut Event, key: [u64; 2], return_address: u64) -> Option<()> {
    let (function, began_ns) = take_pending(point, key, return_address)?;
    (event.function, event.value) = (function, now.wrapping_sub(began_ns));
    maps::tally(function)?.buckets[bucket::<CurrentTask>(event.value)] += 1;
    Some(())
}

/// Starts a walk for `event` from `registers`, and tail-calls its first step.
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
    crate::note_target(walk, slot, config);
    forks::note_fork(walk, pid, config, lineage);
    // Each field goes through `opaque`, or LLVM would copy these structures with a call to `memcpy`.
    walk.registers = Registers {
        pc: CurrentTask::opaque(registers.pc),
        sp: CurrentTask::opaque(registers.sp),
        tracked: core::array::from_fn(
            #[inline(always)]
            |index| CurrentTask::opaque(registers.tracked[index]),
        ),
    };
    let recorded = &mut walk.record.header.event;
    (recorded.action, recorded.function) = (CurrentTask::opaque(event.action), CurrentTask::opaque(event.function));
    (recorded.value, recorded.other) = (CurrentTask::opaque(event.value), CurrentTask::opaque(event.other));
    recorded.message = messages::opaque(event.message);
    let first = walk.begin::<CurrentTask>(config, now, thread, 0);
    walk.record.header.flags = flags;
    maps::tail_call(context, if event.action == action::YIELD { Step::Suspended } else { first });
    // This is reached only if the tail call failed. Release the walk.
    walk.owner = 0;
    None
}
