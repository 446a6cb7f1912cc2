//! The options that say what an output shows of each stack, and the code that applies them for all formats.

use crate::model::{Frame, FrameId, Frames, Kind, Origin, Profile, SampleKey, UNKNOWN};

/// What an output shows of each stack.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct View {
    /// Append ` (file:line)` to frames that have one.
    pub lines: bool,
    /// Leave out native and kernel frames and JIT fragments.
    pub vm_frames_only: bool,
    /// Put one more frame at the root, which says whose the stack is.
    pub group_by: Option<GroupBy>,
    /// In a picture, draw every level of a recursion. Other formats always have them all.
    pub keeps_recursion: bool,
}

/// What a root frame names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum GroupBy {
    /// The Erlang process's registered name, else its label, else its initial call. In Ruby, the thread's name.
    Process,
    /// The Erlang process's pid, or the Ruby thread's address.
    Pid,
    /// The operating system's thread.
    Thread,
    /// The VM, with its node and container.
    OsProcess,
}

impl GroupBy {
    /// The name of the root frame for a sample from `origin`. When grouping by process or pid, work outside any process
    /// gets none, since its stack already starts with a marker.
    fn name(self, origin: &Origin, several_vms: bool) -> Option<String> {
        match self {
            GroupBy::Process => Some(origin.process.as_ref()?.title().into()),
            GroupBy::Pid => {
                Some(origin.qualified(origin.process.as_ref()?.pid.as_deref().unwrap_or(UNKNOWN), several_vms))
            }
            GroupBy::Thread => Some(origin.thread_label()),
            GroupBy::OsProcess => Some(origin.os_process.label()),
        }
    }
}

/// A profile's stacks as a [`View`] shows them. Frames that look the same in the view, such as two lines of one
/// function, become one frame.
pub(super) struct Viewed<'a> {
    profile: &'a Profile,
    /// The frames as they are shown. Their ids differ from those in the profile.
    pub frames: Frames,
    /// For each of the profile's frames, the frame that is shown. `None` if it is hidden, or in no stack.
    by_frame: Vec<Option<FrameId>>,
    /// For each of the profile's origins, the frame of its group.
    by_origin: Vec<Option<FrameId>>,
}

impl<'a> Viewed<'a> {
    pub fn new(profile: &'a Profile, view: View) -> Self {
        let mut frames = Frames::default();
        let mut by_frame = vec![None; profile.frames.0.len()];
        for &id in profile.stacks.iter().flatten() {
            let frame = profile.frames.get(id);
            let shown = &mut by_frame[id.0 as usize];
            if shown.is_none() && (!view.vm_frames_only || frame.kind.is_vm()) {
                let location = frame.location.clone().filter(|_| view.lines);
                *shown = Some(frames.intern(Frame { location, ..frame.clone() }));
            }
        }
        let several_vms = profile.os_processes().len() > 1;
        let group = |origin| Some(frames.named(Kind::Group, &view.group_by?.name(origin, several_vms)?));
        let by_origin = profile.origins.iter().map(group).collect();
        Self { profile, frames, by_frame, by_origin }
    }

    /// The frame that [`View::group_by`] puts at the root of this place's stack.
    pub fn group(&self, place: SampleKey) -> Option<FrameId> {
        self.by_origin[place.origin as usize]
    }

    /// The stack of a place, root first, as indices into [`Self::frames`].
    pub fn stack(&self, place: SampleKey) -> impl DoubleEndedIterator<Item = usize> {
        self.show(self.group(place), &self.profile.stacks[place.stack as usize])
    }

    /// The stacks of two places, without the frames at the root that both share. This makes comparing them cheap, since
    /// deep stacks usually differ in few frames.
    pub fn differences(&self, first: SampleKey, second: SampleKey) -> [impl Iterator<Item = usize>; 2] {
        let groups = [first, second].map(|place| self.group(place));
        let stacks = [first, second].map(|place| &*self.profile.stacks[place.stack as usize]);
        let pairs = stacks[0].iter().zip(stacks[1]);
        let shared = if groups[0] == groups[1] { pairs.take_while(|(one, other)| one == other).count() } else { 0 };
        [0, 1].map(|index| self.show(groups[index], &stacks[index][shared..]))
    }

    fn show(&self, group: Option<FrameId>, stack: &[FrameId]) -> impl DoubleEndedIterator<Item = usize> {
        let frames = stack.iter().filter_map(|id| self.by_frame[id.0 as usize]);
        group.into_iter().chain(frames).map(|id| id.0 as usize)
    }
}
