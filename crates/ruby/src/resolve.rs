//! From a raw record to the Ruby part of its stack.

use super::attach::Attached;
use super::code::Code;
use super::objects::decode;
use super::threads::thread_pid;
use super::top_frame;
use beamsight_offsets::ruby::Minor;
use beamsight_process::clock::now_ns;
use beamsight_process::{Backing, Mappings, Memory};
use beamsight_profile::{
    self as profile, COLLECTION, FrameId, Frames, GVL, Kind, Location, Process, RUNTIME, TRUNCATED, UNKNOWN, printable,
};
use beamsight_runtime::RawSample;
use beamsight_runtime::{Context, VmStack};
use beamsight_unwinder::Stop;
use beamsight_unwinder::ruby::{self, Frame, flag};
use foldhash::HashMap;
use std::rc::Rc;

/// A cache that grows past this many entries starts again.
const MAX_CACHED: usize = 100_000;

const RETRYING_NS: u64 = 100_000_000;

/// The path of the core methods that are written in Ruby starts so.
const INTERNAL: &str = "<internal:";

/// One Ruby, with what has been read of its code.
pub struct RubyVm {
    pub vm: Attached,
    pub(super) layout: ruby::Code,
    /// By a control frame's key, without its pc.
    pub(super) code: HashMap<Frame, Rc<Code>>,
    /// When code was last found to be gone. Records from before that need not look again.
    gone: HashMap<Frame, u64>,
    named: HashMap<Frame, Named>,
    /// A frame, as it is at the location of another.
    placed: HashMap<[FrameId; 2], FrameId>,
    failed_ns: u64,
}

#[derive(Clone, Copy)]
struct Named {
    id: FrameId,
    role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Plain,
    /// See [`Code::is_clause`].
    Clause,
    /// It has its caller's location. This is its function.
    InC(u64),
    /// From 4.0, a core method in Ruby does too, and stands for those that it calls.
    Internal,
    Marker,
}

/// How far the newest frame can be believed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Top {
    Exact,
    /// All but its pc.
    Stale,
    Unfinished,
}

impl RubyVm {
    pub fn new(vm: Attached) -> Self {
        let (code, gone, named, placed) = Default::default();
        Self { layout: vm.description().code, vm, code, gone, named, placed, failed_ns: 0 }
    }

    /// Whether code could not be named a moment ago. If it was only being moved, it can be now, but
    /// the kernel will not wake us for it again.
    pub(super) fn has_just_failed(&self) -> bool {
        now_ns() < self.failed_ns + RETRYING_NS
    }

    pub(super) fn bound_caches(&mut self) {
        self.gone.clear();
        if self.code.len() + self.named.len() + self.placed.len() > MAX_CACHED {
            (self.code, self.named, self.placed) = Default::default();
        }
    }

    pub(super) fn forget_frames(&mut self) {
        let used = foldhash::HashSet::from_iter(self.named.keys().map(|frame| Frame { pc: 0, ..*frame }.key()));
        self.code.retain(|key, _| used.contains(key));
        (self.named, self.placed) = Default::default();
    }

    fn code(&mut self, frame: Frame, raw: &RawSample, memory: &dyn Memory) -> Option<Rc<Code>> {
        let frame = Frame { pc: 0, ..frame };
        if let Some(code) = self.code.get(&frame.key()) {
            return Some(code.clone());
        }
        self.gone.get(&frame).is_none_or(|&found| found < raw.header.time_ns).then_some(())?;
        let (heap, began) = (self.vm.heap(memory), now_ns());
        let code = Code::read_proved(heap, &self.layout, frame, 0);
        if code.is_none() {
            self.gone.insert(frame, began);
            self.failed_ns = began;
        }
        Some(self.code.entry(frame.key()).insert_entry(code?.into()).get().clone())
    }

    fn name(&mut self, frame: Frame, raw: &RawSample, context: &mut Context) -> Result<Named, Stop> {
        if let Some(&named) = self.named.get(&frame.key()) {
            return Ok(named);
        }
        if frame.iseq | frame.method == 0 {
            return Err(Stop::RubyFrameUnreadable);
        }
        let code = self.code(frame, raw, context.memory).ok_or(Stop::RubyCodeGone)?;
        let role = match &code.path {
            None => Role::InC(code.function.unwrap_or(0)),
            Some(path) if self.vm.banner.minor >= Minor(4, 0) && path.starts_with(INTERNAL) => Role::Internal,
            Some(_) if code.as_if_in_c => Role::InC(0),
            Some(_) if code.is_clause => Role::Clause,
            Some(_) => Role::Plain,
        };
        let location = code.path.clone().map(|file| Location { file, line: code.lines.at(frame.pc).unwrap_or(0) });
        let id =
            context.frames.intern(profile::Frame { kind: crate::info::FUNCTION, name: code.name.clone(), location });
        Ok(*self.named.entry(frame.key()).or_insert(Named { id, role }))
    }

    pub(super) fn thread(&mut self, raw: &RawSample, context: &mut Context) -> VmStack {
        let header = &raw.header;
        let mut stop = Stop::from_code(header.vm_stop);
        let last = raw.native.last().filter(|_| header.native_stop == Stop::UnknownMapping.code());
        let in_jit = last.is_some_and(|&address| is_compiled(address, context.mappings));
        // Compiled code stores its pc only before it calls something that may look.
        let is_stale = header.native_stop != 0;
        let native = &raw.native[..raw.native.len() - usize::from(in_jit)];
        let is_unfinished = top_frame::may_be_unfinished(&self.vm, in_jit, native)
            && control_frames(raw).next().is_some_and(|top| {
                let code = self.code(top, raw, context.memory);
                code.map_or(top.iseq | top.method == 0, |code| {
                    !top_frame::is_finished(&self.vm, raw, top, &code, native, context)
                })
            });
        let top = if is_unfinished {
            Top::Unfinished
        } else if is_stale {
            Top::Stale
        } else {
            Top::Exact
        };
        let named = self.named_frames(raw, top, &mut stop, context);
        if named.is_empty() {
            let root =
                if stop.is_some() || header.native_stop == Stop::NoUserRegisters.code() { UNKNOWN } else { RUNTIME };
            let frames = vec![context.frames.named(Kind::Marker, root)];
            return VmStack { frames, native_frames: raw.native.len(), stop, in_process: false };
        }

        // The innermost method in C is in both stacks. The native frames that led to it belong further down.
        let in_c = named
            .iter()
            .enumerate()
            .find_map(|(depth, it)| if let Role::InC(function) = it.role { Some((depth, function)) } else { None });
        let own = in_c.filter(|_| !native.is_empty()).and_then(|(depth, function)| {
            let extent = context.native.function(function)?;
            Some(native.iter().position(|address| extent.contains(address))? + usize::from(depth == 0))
        });
        let collection = header.has(flag::COLLECTING).then(|| context.frames.named(Kind::Collection, COLLECTION));
        let gvl = header.has(flag::WAITS_FOR_GVL).then(|| context.frames.named(Kind::Marker, GVL));
        let frames = collection.or(gvl).into_iter().chain(self.place(named, context.frames)).collect();
        VmStack { frames, native_frames: own.unwrap_or(native.len()), stop, in_process: true }
    }

    /// Root first.
    pub(super) fn saved_frames(&mut self, raw: &RawSample, is_stale: bool, context: &mut Context) -> Vec<FrameId> {
        let named = self.named_frames(raw, if is_stale { Top::Stale } else { Top::Exact }, &mut None, context);
        self.place(named, context.frames).rev().collect()
    }

    /// Leaf first, without the frames that a backtrace leaves out.
    fn named_frames(
        &mut self,
        raw: &RawSample,
        top: Top,
        stop: &mut Option<Stop>,
        context: &mut Context,
    ) -> Vec<Named> {
        let gap = (raw.header.vm_stop == Stop::RubyTooDeep.code()).then_some(raw.header.vm.ruby().leaf_frames as usize);
        let marker = |name, frames: &mut Frames| Named { id: frames.named(Kind::Marker, name), role: Role::Marker };
        let mut all: Vec<Named> = Vec::with_capacity(raw.header.vm.ruby().frames as usize + 1);
        let mut after_clause = false;
        for (index, frame) in control_frames(raw).enumerate().skip(usize::from(top == Top::Unfinished)) {
            if gap == Some(index) {
                all.push(marker(TRUNCATED, context.frames));
                after_clause = false;
            }
            let frame = if index == 0 && top == Top::Stale { Frame { pc: 0, ..frame } } else { frame };
            let named = self.name(frame, raw, context).unwrap_or_else(|cause| {
                stop.get_or_insert(cause);
                marker(UNKNOWN, context.frames)
            });
            if named.role == Role::Internal {
                // At the leaf they are what takes the time, so there they stay.
                let called = all.iter().rposition(|it| !matches!(it.role, Role::InC(_) | Role::Internal));
                all.truncate(called.map_or(all.len(), |last| last + 1));
            }
            if !std::mem::replace(&mut after_clause, named.role == Role::Clause) {
                all.push(named);
            }
        }
        let is_cut = gap.is_some_and(|gap| gap as u64 == raw.header.vm.ruby().frames)
            || raw.header.vm_stop == Stop::RubyThreadUnreadable.code();
        if is_cut && !all.is_empty() {
            all.push(marker(TRUNCATED, context.frames));
        }
        all
    }

    /// Gives methods in C the locations of their callers.
    fn place(
        &mut self,
        mut named: Vec<Named>,
        frames: &mut Frames,
    ) -> impl DoubleEndedIterator<Item = FrameId> + use<> {
        let mut caller = None;
        for Named { id, role } in named.iter_mut().rev() {
            match (role, caller) {
                (Role::InC(_) | Role::Internal, Some(caller)) => {
                    let placed = || {
                        frames.intern(profile::Frame {
                            location: frames.get(caller).location.clone(),
                            ..frames.get(*id).clone()
                        })
                    };
                    *id = *self.placed.entry([*id, caller]).or_insert_with(placed);
                }
                (Role::InC(_) | Role::Internal, None) => {}
                _ => caller = Some(*id),
            }
        }
        named.into_iter().map(|named| named.id)
    }

    /// A thread with no name is known by where it starts, as in `Thread#inspect`.
    pub(super) fn identify(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        let head = &raw.header.vm.ruby();
        let name =
            object::pod::bytes_of_slice(&head.name).get(..head.name_length as usize).filter(|name| !name.is_empty());
        let root =
            control_frames(raw).rev().find(|frame| frame.iseq != 0).and_then(|frame| self.code(frame, raw, memory));
        Process {
            pid: raw.header.has(flag::THREAD).then(|| thread_pid(head.thread)),
            name: name.map(|name| printable(&decode(without_cut_character(name, head))).into()),
            label: raw.header.has(flag::MAIN_THREAD).then(|| "main".into()),
            label_shape: raw.header.has(flag::MAIN_THREAD).then(|| "main".into()),
            initial_call: root.and_then(|code| Some(format!("{}:{}", code.path.as_ref()?, code.lines.first()?).into())),
        }
    }
}

/// Leaf first.
fn control_frames(raw: &RawSample) -> impl DoubleEndedIterator<Item = Frame> {
    raw.vm.as_chunks().0.iter().map(|&words| Frame::unpack(words))
}

/// A name that fills the record may end in the middle of a character.
fn without_cut_character<'a>(name: &'a [u8], head: &ruby::Head) -> &'a [u8] {
    match str::from_utf8(name) {
        Err(error) if error.error_len().is_none() && name.len() == size_of_val(&head.name) => {
            &name[..error.valid_up_to()]
        }
        _ => name,
    }
}

/// A JIT reserves its memory with no rights, and makes pages executable as it fills them.
pub(super) fn is_compiled(address: u64, mappings: &Mappings) -> bool {
    mappings
        .find(address)
        .is_some_and(|region| region.backing == Backing::Anonymous && (region.executable || !region.readable))
}
