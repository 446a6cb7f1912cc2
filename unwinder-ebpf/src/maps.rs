//! The maps, and references into them.

use crate::memory::Current;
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

// User space sets the sizes of these.
/// From a process id, as the initial PID namespace has it, to an index in `CURRENT`.
#[map]
pub static TARGETS: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);
/// For each target, where in `CONFIGS` its newest description is.
#[map]
static CURRENT: Array<u32> = Array::with_max_entries(1, 0);
#[map]
static CONFIGS: Array<WalkConfig> = Array::with_max_entries(1, 0);
#[map]
static CODE_CACHES: Array<CodeCache> = Array::with_max_entries(1, 0);
#[map]
pub static TABLES: Array<TableChunk> = Array::with_max_entries(1, 0);
/// Each thread's last block, by the address of its task.
#[map]
pub static BLOCKS: LruHashMap<u64, Block> = LruHashMap::with_max_entries(1, 0);
#[map]
static WALKS: PerCpuArray<Walk> = PerCpuArray::with_max_entries(1, 0);
#[map]
static CHUNKS: PerCpuArray<Chunk> = PerCpuArray::with_max_entries(1, 0);
#[map]
static POINTS: HashMap<u64, Point> = HashMap::with_max_entries(1, 0);
/// By a thread or a process, and a place on its stack.
#[map]
pub static PENDING: LruHashMap<[u64; 2], Pending> = LruHashMap::with_max_entries(1, 0);
/// How many calls came from each return address, by its key and the function.
#[map]
pub static CALLERS: PerCpuHashMap<[u64; 2], u64> = PerCpuHashMap::with_max_entries(1, 0);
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
#[map]
static STEPS: ProgramArray = ProgramArray::with_max_entries(Step::Emit as u32 + 1, 0);
/// User space turns this into a ring buffer where the kernel has them.
#[map]
static SAMPLES: PerfEventByteArray = PerfEventByteArray::new(0);

#[inline(always)]
pub fn samples() -> *mut c_void {
    (&raw const SAMPLES).cast_mut().cast()
}

/// The config with this process id, after its place in `CONFIGS`.
#[inline(always)]
pub fn config(pid: u32) -> Option<(u32, &'static WalkConfig)> {
    // SAFETY: the map is preallocated, so the value stays readable while the program runs.
    let slot = *CURRENT.get(*unsafe { TARGETS.get(pid) }?)?;
    Some((slot, CONFIGS.get(slot)?))
}

/// Also counts a hit of it.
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

/// A walk that no preempted probe has. One that is a second old was given up half way.
#[inline(always)]
pub fn claim_walk(thread: u32, now: u64) -> Option<&'static mut Walk> {
    for index in 0..WALKS_PER_CPU {
        let walk = walk(index)?;
        // It may have been claimed after `now`, while this probe was preempted.
        let age = now.wrapping_sub(walk.record.header.time_ns) as i64;
        if walk.owner == 0 || walk.owner == thread.into() || age >= 1 << 30 {
            (walk.record.header.time_ns, walk.owner) = (now, thread.into());
            return Some(walk);
        }
    }
    None
}

/// The index of the walk that this thread has claimed. A sampler has only one, which has no owner.
#[inline(always)]
pub fn own_walk() -> u32 {
    let mut own = 0;
    for index in 1..WALKS_PER_CPU {
        let Some(walk) = walk(index) else { break };
        let differs = walk.owner ^ u64::from(bpf_get_current_pid_tgid() as u32);
        own += u64::from(index) * (Current::opaque(differs.wrapping_sub(1)) >> 63);
    }
    own as u32
}

#[inline(always)]
pub fn workspace() -> Option<Workspace<'static>> {
    let index = own_walk();
    let (walk, chunk) = (walk(index)?, chunk(index)?);
    let config = CONFIGS.get(walk.config as u32)?;
    let copy = match config.code_cache {
        // SAFETY: the helper has no preconditions.
        CACHE_PER_CPU => unsafe { helpers::bpf_get_smp_processor_id() },
        own => own as u32,
    };
    // SAFETY: other CPUs write these too, but they hold only plain words, the verifier bounds every
    // access whatever those are, and both types are designed for such races.
    let (code_cache, fingerprints) =
        unsafe { (&mut *CODE_CACHES.get_ptr_mut(copy)?, &mut *FINGERPRINTS.get_ptr_mut(0)?) };
    Some(Workspace { walk, chunk, config, code_cache, fingerprints })
}

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(value) = COUNTERS.get_ptr_mut(counter as u32) {
        // SAFETY: the value is this CPU's, and perf programs do not nest.
        unsafe { *value += 1 };
    }
}

/// Returns only if the tail call failed, which user space sees as a sample taken and not sent.
#[inline(always)]
pub fn go_to(context: &impl EbpfContext, step: Step) {
    // SAFETY: nothing on the stack needs dropping.
    unsafe { STEPS.tail_call(context, step as u32) }
}
