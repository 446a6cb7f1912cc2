//! The maps that several programs use, and functions that borrow their values.

use crate::memory::CurrentTask;
use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, PerCpuHashMap, PerfEventByteArray, ProgramArray};
use beamsight_unwinder::interface::{Counter, Settings, TaskProbe};
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::probe::{Pending, Point, Tally, WALKS_PER_CPU};
use beamsight_unwinder::record::Block;
use beamsight_unwinder::{CACHE_PER_CPU, Chunk, CodeCache, Fingerprints, Memory, Step, Walk, WalkConfig, Workspace};
use core::ffi::c_void;

// User space sets the size of each map in this first group when it loads the object.
/// From a process id in the initial PID namespace to the target's index in `CURRENT`.
#[map]
pub static TARGETS: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);
/// For each target, the index in `CONFIGS` of its newest configuration.
#[map]
static CURRENT: Array<u32> = Array::with_max_entries(1, 0);
/// The targets' configurations. An update goes to another slot, since a walk may be reading the old one.
#[map]
static CONFIGS: Array<WalkConfig> = Array::with_max_entries(1, 0);
/// One cache for each target or for each CPU: see [`WalkConfig::code_cache`].
#[map]
static CODE_CACHES: Array<CodeCache> = Array::with_max_entries(1, 0);
/// The pool of native unwind tables.
#[map]
pub static TABLES: Array<TableChunk> = Array::with_max_entries(1, 0);
/// Each thread's last block, by the address of its task.
#[map]
pub static BLOCKS: LruHashMap<u64, Block> = LruHashMap::with_max_entries(1, 0);
/// The walks in progress. A sampler has one for each CPU, and a trace [`WALKS_PER_CPU`].
#[map]
static WALKS: PerCpuArray<Walk> = PerCpuArray::with_max_entries(1, 0);
/// Each walk's buffer for the VM's stack, at the same index.
#[map]
static CHUNKS: PerCpuArray<Chunk> = PerCpuArray::with_max_entries(1, 0);
/// The probed addresses and system calls, by [`beamsight_unwinder::probe::key`].
#[map]
static POINTS: HashMap<u64, Point> = HashMap::with_max_entries(1, 0);
/// The calls that have begun and not ended. A key is a thread or an Erlang process, and a position on its stack.
#[map]
pub static PENDING: LruHashMap<[u64; 2], Pending> = LruHashMap::with_max_entries(1, 0);
/// How many calls came from each caller. A key is the return address, as a point's key, and the called function.
#[map]
pub static CALLERS: PerCpuHashMap<[u64; 2], u64> = PerCpuHashMap::with_max_entries(1, 0);
/// The counts of each traced function.
#[map]
static TALLIES: PerCpuArray<Tally> = PerCpuArray::with_max_entries(1, 0);

#[map]
static FINGERPRINTS: Array<Fingerprints> = Array::with_max_entries(1, 0);
#[map]
pub static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map]
pub static TASK_PROBE: Array<TaskProbe> = Array::with_max_entries(1, 0);
#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(Counter::COUNT, 0);
/// The tail-call table: each step's program, at the step's number.
#[map]
static STEPS: ProgramArray = ProgramArray::with_max_entries(Step::Emit as u32 + 1, 0);
/// The buffer of records for user space. The loader turns it into a ring buffer where the kernel has them.
#[map]
static SAMPLES: PerfEventByteArray = PerfEventByteArray::new(0);

/// `SAMPLES` as an untyped pointer for the kernel's helpers, since its type is decided only when it is loaded.
#[inline(always)]
pub fn samples() -> *mut c_void {
    (&raw const SAMPLES).cast_mut().cast()
}

/// If `pid` is a target, the index in `CONFIGS` of its configuration, and that configuration.
#[inline(always)]
pub fn config(pid: u32) -> Option<(u32, &'static WalkConfig)> {
    // SAFETY: the map is preallocated, so the value stays readable while the program runs.
    let slot = *CURRENT.get(*unsafe { TARGETS.get(pid) }?)?;
    Some((slot, CONFIGS.get(slot)?))
}

/// Looks up a point, and counts a hit of it.
#[inline(always)]
pub fn point(key: u64) -> Option<&'static Point> {
    // SAFETY: as for the targets. Only the count is written, and it need not be exact.
    let point = unsafe { &mut *POINTS.get_ptr_mut(key)? };
    point.hits += 1;
    Some(point)
}

#[inline(always)]
pub fn tally(function: u64) -> Option<&'static mut Tally> {
    // SAFETY: the value is this CPU's, and holds only counts.
    TALLIES.get_ptr_mut(function as u32).map(|tally| unsafe { &mut *tally })
}

#[inline(always)]
pub fn walk(index: u32) -> Option<&'static mut Walk> {
    // SAFETY: the value is this CPU's. Timers do not nest, a probe has claimed it, and each program takes it once.
    WALKS.get_ptr_mut(index).map(|walk| unsafe { &mut *walk })
}

#[inline(always)]
pub fn chunk(index: u32) -> Option<&'static mut Chunk> {
    // SAFETY: as for `walk`.
    CHUNKS.get_ptr_mut(index).map(|chunk| unsafe { &mut *chunk })
}

/// Claims one of this CPU's walks for a probe. A probe can be preempted, so other threads may hold some of them. A
/// claim that is about a second old (2^30 ns) was abandoned half way, and is taken over.
#[inline(always)]
pub fn claim_walk(thread: u32, now: u64) -> Option<&'static mut Walk> {
    for index in 0..WALKS_PER_CPU {
        let walk = walk(index)?;
        // The age is signed: another thread may have claimed the walk after `now`, while this probe was preempted.
        let age = now.wrapping_sub(walk.record.header.time_ns) as i64;
        if walk.owner == 0 || walk.owner == thread.into() || age >= 1 << 30 {
            (walk.record.header.time_ns, walk.owner) = (now, thread.into());
            return Some(walk);
        }
    }
    None
}

/// The index of the walk that the current thread has claimed, or 0. A sampler has only that walk, and never claims it.
///
/// A tail call passes no arguments, so each step finds its walk again in this way.
#[inline(always)]
pub fn claimed_walk_index() -> u32 {
    let mut own = 0;
    for index in 1..WALKS_PER_CPU {
        let Some(walk) = walk(index) else { break };
        let differs = walk.owner ^ u64::from(bpf_get_current_pid_tgid() as u32);
        // Adds `index` if `differs` is 0. After a branch, the verifier would check the whole step once for each index.
        own += u64::from(index) * (CurrentTask::opaque(differs.wrapping_sub(1)) >> 63);
    }
    own as u32
}

/// Borrows all that a step of the current thread's walk works in.
#[inline(always)]
pub fn workspace() -> Option<Workspace<'static>> {
    let index = claimed_walk_index();
    let (walk, chunk) = (walk(index)?, chunk(index)?);
    let config = CONFIGS.get(walk.config as u32)?;
    let cache_index = match config.code_cache {
        // SAFETY: the helper has no preconditions.
        CACHE_PER_CPU => unsafe { helpers::bpf_get_smp_processor_id() },
        own => own as u32,
    };
    // SAFETY: other CPUs write these too, but they hold only plain words, the verifier bounds every
    // access whatever those are, and both types are designed for such races.
    let (code_cache, fingerprints) =
        unsafe { (&mut *CODE_CACHES.get_ptr_mut(cache_index)?, &mut *FINGERPRINTS.get_ptr_mut(0)?) };
    Some(Workspace { walk, chunk, config, code_cache, fingerprints })
}

/// Adds 1 to this CPU's counter.
#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(value) = COUNTERS.get_ptr_mut(counter as u32) {
        // SAFETY: the value is this CPU's, and perf programs do not nest.
        unsafe { *value += 1 };
    }
}

/// Jumps to the program of `step`. Returns only if that failed, which user space sees as a sample that was taken and
/// not sent.
///
/// Each step has a call of its own. The kernel turns a tail call with a constant index into a direct jump, which spares
/// reading the table and the program's header. Between two samples both have left the CPU's caches.
#[inline(always)]
pub fn tail_call(context: &impl EbpfContext, step: Step) {
    macro_rules! one_call_each {
        ($($step:ident)*) => {
            match step {
                $(Step::$step => tail_call_at::<{ Step::$step as u32 }>(context),)*
            }
        };
    }
    one_call_each!(Native Locate Suspended Identify Scan Place Label Enter Gather Fingerprint Emit);
}

/// It is assembly, because LLVM would merge calls that differ only in their index.
#[inline(always)]
fn tail_call_at<const INDEX: u32>(context: &impl EbpfContext) {
    // SAFETY: helper 12 is `bpf_tail_call`, which takes these three arguments and overwrites only r0 to r5. Nothing on
    // the stack needs dropping.
    unsafe {
        core::arch::asm!(
            "r3 = {index}",
            "call 12",
            index = const INDEX,
            inout("r1") context.as_ptr() => _,
            inout("r2") &raw const STEPS => _,
            out("r0") _, out("r3") _, out("r4") _, out("r5") _,
        );
    }
}
