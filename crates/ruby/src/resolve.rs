//! Turns the control frames of a sample into named frames, and caches what it reads of the Ruby's code.

use crate::attach::Attached;
use crate::code::Code;
use crate::info::FUNCTION;
use crate::top_frame;
use beamsight_offsets::ruby::Minor;
use beamsight_process::clock::now_ns;
use beamsight_process::{Backing, Mappings, Memory};
use beamsight_profile::{
    self as profile, COLLECTION, FrameId, Frames, GVL, Kind, Location, RUNTIME, TRUNCATED, UNKNOWN,
};
use beamsight_runtime::{Context, RawSample, VmStack};
use beamsight_unwinder::Stop;
use beamsight_unwinder::ruby::{self, Frame, flag};
use foldhash::{HashMap, HashSet};
use std::rc::Rc;

/// The caches are emptied once they have more entries than this in all.
const MAX_CACHED: usize = 100_000;

/// For this long after code could not be read, [`RubyVm::is_retrying`] is true.
const RETRY_PERIOD_NS: u64 = 100_000_000;

/// How the path starts of a core method that is written in Ruby.
const INTERNAL_PATH_PREFIX: &str = "<internal:";

/// A Ruby that has been attached to, with what has been read of its code.
pub struct RubyVm {
    /// What attaching found. The fuzzer takes it back, to start again with empty caches.
    pub vm: Attached,
    /// The offsets that a fingerprint is computed with.
    pub(crate) fingerprint_layout: ruby::Code,
    /// The code that has been read, by [`code_key`].
    pub(crate) code: HashMap<Frame, Rc<Code>>,
    /// For code that could not be read, the time of the last attempt. A sample from before that time gets no new one.
    failed_reads_ns: HashMap<Frame, u64>,
    /// The time of the last failed attempt to read any code.
    last_failure_ns: u64,
    /// The frames that have been named, by [`Frame::key`].
    named: HashMap<Frame, NamedFrame>,
    /// Copies of frames that have their caller's file and line.
    at_caller: HashMap<Call, FrameId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Call {
    callee: FrameId,
    caller: FrameId,
}

#[derive(Clone, Copy)]
struct NamedFrame {
    id: FrameId,
    role: Role,
}

/// How a backtrace treats a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Ruby code, shown at its own file and line.
    Plain,
    /// A `rescue` or `ensure` clause, which hides the frame below it. See [`Code::is_clause`].
    Clause,
    /// A method in C, shown at its caller's file and line. `function` is the address of the C function, or else 0.
    InC { function: u64 },
    /// From 4.0, a core method in Ruby. It is shown at its caller's file and line, and hides the core methods that
    /// it calls.
    Internal,
    /// `[unknown]` or `[truncated]`
    Marker,
}

impl Role {
    fn takes_callers_location(self) -> bool {
        matches!(self, Role::InC { .. } | Role::Internal)
    }
}

/// How much of the newest control frame can be trusted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TopFrame {
    Exact,
    /// Its code is right, but its pc may be out of date, so it gets no line.
    StalePc,
    /// It is being pushed or popped, and is left out. See [`top_frame`].
    Unfinished,
}

impl RubyVm {
    /// Starts with empty caches.
    pub fn new(vm: Attached) -> Self {
        Self {
            fingerprint_layout: vm.walk_config().code,
            vm,
            code: HashMap::default(),
            failed_reads_ns: HashMap::default(),
            last_failure_ns: 0,
            named: HashMap::default(),
            at_caller: HashMap::default(),
        }
    }

    /// Whether some code could not be read a moment ago. If the collector was only moving that code, a later sample of
    /// it can be named. But the kernel wakes the recorder only once for each fingerprint, so the recorder must poll.
    pub(crate) fn is_retrying(&self) -> bool {
        now_ns() < self.last_failure_ns + RETRY_PERIOD_NS
    }

    /// Forgets which reads failed, and empties the caches if they are over [`MAX_CACHED`].
    pub(crate) fn limit_caches(&mut self) {
        self.failed_reads_ns.clear();
        if self.code.len() + self.named.len() + self.at_caller.len() > MAX_CACHED {
            self.code = HashMap::default();
            self.named = HashMap::default();
            self.at_caller = HashMap::default();
        }
    }

    /// Drops every [`FrameId`], and the code that no frame has been named from since the last call.
    pub(crate) fn drop_frame_ids(&mut self) {
        let in_use: HashSet<Frame> = self.named.keys().copied().map(code_key).collect();
        self.code.retain(|key, _| in_use.contains(key));
        self.named = HashMap::default();
        self.at_caller = HashMap::default();
    }

    /// The code that a control frame of `raw` runs, from the cache or else from the VM. `None` if it has been freed or
    /// moved since the sample.
    pub(crate) fn code_of(&mut self, frame: Frame, raw: &RawSample, memory: &dyn Memory) -> Option<Rc<Code>> {
        let frame = Frame { pc: 0, ..frame };
        if let Some(code) = self.code.get(&frame.key()) {
            return Some(code.clone());
        }
        if self.failed_reads_ns.get(&frame).is_some_and(|&failed_ns| failed_ns >= raw.header.time_ns) {
            return None;
        }
        let started_ns = now_ns();
        let Some(code) = Code::read_validated(self.vm.heap(memory), &self.fingerprint_layout, frame, 0) else {
            self.failed_reads_ns.insert(frame, started_ns);
            self.last_failure_ns = started_ns;
            return None;
        };
        let code = Rc::new(code);
        self.code.insert(frame.key(), code.clone());
        Some(code)
    }

    /// The Ruby part of a sample's stack.
    pub(crate) fn resolve_sample(&mut self, raw: &RawSample, context: &mut Context) -> VmStack {
        let header = &raw.header;
        let mut stop = Stop::from_code(header.vm_stop);
        // The native walk ends at the JIT's code, which is in no file. That last address is not shown as a frame.
        let unknown_address = raw.native.last().filter(|_| header.native_stop == Stop::UnknownMapping.code());
        let in_jit = unknown_address.is_some_and(|&address| is_jit_code(address, context.mappings));
        let native = &raw.native[..raw.native.len() - usize::from(in_jit)];

        let top = self.classify_top_frame(raw, in_jit, native, context);
        let named = self.name_frames(raw, top, &mut stop, context);
        if named.is_empty() {
            let has_failed = stop.is_some() || header.native_stop == Stop::NoUserRegisters.code();
            let root = context.frames.named(Kind::Marker, if has_failed { UNKNOWN } else { RUNTIME });
            return VmStack { frames: vec![root], native_frames: raw.native.len(), stop, in_process: false };
        }

        let native_frames = native_frames_above(&named, native, context).unwrap_or(native.len());
        let collection = header.has(flag::COLLECTING).then(|| context.frames.named(Kind::Collection, COLLECTION));
        let gvl = header.has(flag::WAITS_FOR_GVL).then(|| context.frames.named(Kind::Marker, GVL));
        let ruby_frames = self.with_callers_locations(named, context.frames);
        let frames = collection.or(gvl).into_iter().chain(ruby_frames).collect();
        VmStack { frames, native_frames, stop, in_process: true }
    }

    /// The stack of a thread that was walked from its saved state, root first. The saved pc of a thread that
    /// `is_running` is out of date.
    pub(crate) fn resolve_saved(&mut self, raw: &RawSample, is_running: bool, context: &mut Context) -> Vec<FrameId> {
        let top = if is_running { TopFrame::StalePc } else { TopFrame::Exact };
        let named = self.name_frames(raw, top, &mut None, context);
        self.with_callers_locations(named, context.frames).rev().collect()
    }

    /// `native` has the addresses of the native frames above the interpreter or the JIT's code.
    fn classify_top_frame(&mut self, raw: &RawSample, in_jit: bool, native: &[u64], context: &Context) -> TopFrame {
        if top_frame::may_be_unfinished(&self.vm, in_jit, native)
            && let Some(top) = control_frames(raw).next()
        {
            let is_finished = match self.code_of(top, raw, context.memory) {
                Some(code) => top_frame::is_finished(&self.vm, raw, top, &code, native, context),
                None => !is_unreadable(top),
            };
            if !is_finished {
                return TopFrame::Unfinished;
            }
        }
        // A native walk that ended early may have come from compiled code, which stores its pc only before it calls
        // something that may look at the pc.
        if raw.header.native_stop != 0 { TopFrame::StalePc } else { TopFrame::Exact }
    }

    /// Names the control frames, leaf first, and leaves out those that Ruby's backtraces leave out. If `stop` is
    /// `None`, it is set to the reason for the first frame that could not be named.
    fn name_frames(
        &mut self,
        raw: &RawSample,
        top: TopFrame,
        stop: &mut Option<Stop>,
        context: &mut Context,
    ) -> Vec<NamedFrame> {
        let head = raw.header.vm.ruby();
        // Of a stack that is too deep, the walk keeps both ends. This is the index of the first frame after the gap.
        let gap = (raw.header.vm_stop == Stop::RubyTooDeep.code()).then_some(head.leaf_frames as usize);
        let mut stack: Vec<NamedFrame> = Vec::with_capacity(head.frames as usize + 1);
        let mut is_below_clause = false;
        for (index, mut frame) in control_frames(raw).enumerate().skip(usize::from(top == TopFrame::Unfinished)) {
            if gap == Some(index) {
                stack.push(marker(TRUNCATED, context.frames));
                is_below_clause = false;
            }
            if index == 0 && top == TopFrame::StalePc {
                frame.pc = 0;
            }
            let named = self.name_frame(frame, raw, context).unwrap_or_else(|cause| {
                stop.get_or_insert(cause);
                marker(UNKNOWN, context.frames)
            });
            if named.role == Role::Internal {
                // Hide the core methods that this one called. If they reach up to the leaf they stay, since there they
                // are what takes the time.
                if let Some(last_shown) = stack.iter().rposition(|callee| !callee.role.takes_callers_location()) {
                    stack.truncate(last_shown + 1);
                }
            }
            if !is_below_clause {
                stack.push(named);
            }
            is_below_clause = named.role == Role::Clause;
        }
        let lacks_root =
            gap.is_some_and(|gap| gap as u64 == head.frames) || raw.header.vm_stop == Stop::RubyThreadUnreadable.code();
        if lacks_root && !stack.is_empty() {
            stack.push(marker(TRUNCATED, context.frames));
        }
        stack
    }

    fn name_frame(&mut self, frame: Frame, raw: &RawSample, context: &mut Context) -> Result<NamedFrame, Stop> {
        if let Some(&named) = self.named.get(&frame.key()) {
            return Ok(named);
        }
        if is_unreadable(frame) {
            return Err(Stop::RubyFrameUnreadable);
        }
        let code = self.code_of(frame, raw, context.memory).ok_or(Stop::RubyCodeGone)?;
        let role = match &code.path {
            None => Role::InC { function: code.c_function.unwrap_or(0) },
            Some(path) if self.vm.banner.minor >= Minor(4, 0) && path.starts_with(INTERNAL_PATH_PREFIX) => {
                Role::Internal
            }
            Some(_) if code.is_shown_as_c => Role::InC { function: 0 },
            Some(_) if code.is_clause => Role::Clause,
            Some(_) => Role::Plain,
        };
        let location = code.path.clone().map(|file| Location { file, line: code.lines.at(frame.pc).unwrap_or(0) });
        let id = context.frames.intern(profile::Frame { kind: FUNCTION, name: code.name.clone(), location });
        Ok(*self.named.entry(frame.key()).or_insert(NamedFrame { id, role }))
    }

    /// Gives each core method the file and line of its nearest caller that is not one, as Ruby's backtraces do. Both
    /// `stack` and the result are leaf first.
    fn with_callers_locations(
        &mut self,
        mut stack: Vec<NamedFrame>,
        frames: &mut Frames,
    ) -> impl DoubleEndedIterator<Item = FrameId> + use<> {
        let mut caller = None;
        for named in stack.iter_mut().rev() {
            if !named.role.takes_callers_location() {
                caller = Some(named.id);
            } else if let Some(caller) = caller {
                let callee = named.id;
                named.id = *self.at_caller.entry(Call { callee, caller }).or_insert_with(|| {
                    let location = frames.get(caller).location.clone();
                    frames.intern(profile::Frame { location, ..frames.get(callee).clone() })
                });
            }
        }
        stack.into_iter().map(|named| named.id)
    }
}

/// How many native frames, from the leaf, belong above the Ruby frames. `None` if nothing shows where to cut.
///
/// The newest method in C is on both stacks. The native frames that led to its function belong further down, and are
/// dropped. The function's own native frame is kept only if that method is the newest Ruby frame.
fn native_frames_above(stack: &[NamedFrame], native: &[u64], context: &Context) -> Option<usize> {
    if native.is_empty() {
        return None;
    }
    let (depth, function) = stack.iter().enumerate().find_map(|(depth, named)| match named.role {
        Role::InC { function } => Some((depth, function)),
        _ => None,
    })?;
    let extent = context.native.function(function)?;
    let callees = native.iter().position(|address| extent.contains(address))?;
    Some(callees + usize::from(depth == 0))
}

fn marker(name: &str, frames: &mut Frames) -> NamedFrame {
    NamedFrame { id: frames.named(Kind::Marker, name), role: Role::Marker }
}

/// The control frames that the walk copied, leaf first.
pub(crate) fn control_frames(raw: &RawSample) -> impl DoubleEndedIterator<Item = Frame> {
    raw.vm.as_chunks().0.iter().map(|&words| Frame::unpack(words))
}

/// What identifies a frame's code, wherever in that code the frame is.
pub(crate) fn code_key(frame: Frame) -> Frame {
    Frame { pc: 0, ..frame }.key()
}

/// Whether the walk could not read the frame, which it reports as one with neither an iseq nor a method.
pub(crate) fn is_unreadable(frame: Frame) -> bool {
    frame.iseq == 0 && frame.method == 0
}

/// Whether `address` is in memory such as a JIT has. A JIT reserves anonymous memory with no access rights, and makes
/// pages executable as it fills them, so `mappings` may show either state.
pub(crate) fn is_jit_code(address: u64, mappings: &Mappings) -> bool {
    mappings
        .find(address)
        .is_some_and(|region| region.backing == Backing::Anonymous && (region.executable || !region.readable))
}
