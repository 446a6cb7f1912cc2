//! The rows of a dump. A VM may have millions of processes, so each row is small, and what rows share is kept once.

use beamsight_profile::{FrameId, Interned, Process};
use beamsight_runtime::{Activity, GvlUse, Idleness, Peer, Reading, Sizes};
use foldhash::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

/// Stands for a number or an index that a row lacks.
const NONE: u32 = u32::MAX;

/// No further registry is read once this many processes have a name from one.
const MAX_KEPT_NAMES: usize = 1 << 17;

/// One process. [`Rows`] has the methods that give the rest of it.
pub struct Row {
    /// See [`beamsight_runtime::Vitals::id`].
    pub id: u64,
    pub(super) slot: u64,
    memory: u64,
    /// `u64::MAX` if it is not known.
    binary_bytes: u64,
    message_queue_len: u32,
    /// Rows that have the same stack have the same number here.
    pub stack: u32,
    /// The same for its name and its initial call.
    pub kind: u32,
    /// Where its label starts in [`Rows::labels`].
    label: u32,
    callee: u32,
    state: u8,
    has_memory: bool,
    memory_is_estimate: bool,
    pub activity: Activity,
    pub idleness: Idleness,
}

const _: () = assert!(size_of::<Row>() <= 64);

impl Row {
    pub fn sizes(&self) -> Sizes {
        Sizes {
            message_queue_len: (self.message_queue_len != NONE).then_some(self.message_queue_len.into()),
            memory: self.has_memory.then_some(self.memory),
            memory_is_estimate: self.memory_is_estimate,
            binary_bytes: Some(self.binary_bytes).filter(|&bytes| bytes != u64::MAX),
        }
    }
}

/// In the order in which they were read.
#[derive(Default)]
pub struct Rows {
    rows: Vec<Row>,
    stacks: Interned<Rc<[FrameId]>>,
    /// With no pids and no labels.
    kinds: Interned<Rc<Process>>,
    /// Each ends with a newline, which a label cannot have.
    labels: String,
    callees: Interned<Peer>,
    states: Interned<&'static str>,
    /// By id.
    gvl: HashMap<u64, GvlUse>,
    /// By id: the names that registries keep. They are no part of a kind, so that many such processes still make one group.
    kept_names: HashMap<u64, Arc<str>>,
}

impl std::ops::Deref for Rows {
    type Target = [Row];

    fn deref(&self) -> &[Row] {
        &self.rows
    }
}

impl Rows {
    pub(super) fn push(&mut self, slot: u64, reading: &Reading) {
        let Reading { vitals, sizes, .. } = *reading;
        let (kind, label) = self.intern_names(&reading.names);
        let row = Row {
            id: vitals.id,
            slot,
            memory: sizes.memory.unwrap_or(0),
            binary_bytes: sizes.binary_bytes.unwrap_or(u64::MAX),
            message_queue_len: sizes.message_queue_len.and_then(|length| length.try_into().ok()).unwrap_or(NONE),
            stack: reading.stack.clone().map_or(NONE, |stack| self.stacks.insert_full(stack).0 as u32),
            kind,
            label,
            callee: reading.call.clone().map_or(NONE, |call| self.callees.insert_full(call.callee).0 as u32),
            state: self.states.insert_full(reading.state).0 as u8,
            has_memory: sizes.memory.is_some(),
            memory_is_estimate: sizes.memory_is_estimate,
            activity: vitals.activity,
            idleness: reading.idleness,
        };
        self.rows.push(row);
        self.gvl.extend(reading.gvl.map(|gvl| (vitals.id, gvl)));
    }

    /// Puts a later reading of a process in the place of its row. The row keeps its sizes.
    pub(super) fn replace(&mut self, index: usize, reading: &Reading) {
        let old = &self.rows[index];
        self.push(old.slot, &Reading { sizes: old.sizes(), ..reading.clone() });
        self.rows.swap_remove(index);
    }

    pub(super) fn set_stack(&mut self, index: usize, stack: Rc<[FrameId]>) {
        self.rows[index].stack = self.stacks.insert_full(stack).0 as u32;
    }

    pub(super) fn set_names(&mut self, index: usize, process: &Process) {
        (self.rows[index].kind, self.rows[index].label) = self.intern_names(&process.clone().into());
    }

    /// Replaces the names of each kind of process.
    pub(crate) fn rename(&mut self, new_names: impl Fn(&Process) -> Process) {
        let old = std::mem::take(&mut self.kinds);
        let kinds = Vec::from_iter(old.iter().map(|names| self.kinds.insert_full(new_names(names).into()).0 as u32));
        self.rows.iter_mut().for_each(|row| row.kind = kinds[row.kind as usize]);
    }

    /// Returns a row's `kind` and `label`.
    fn intern_names(&mut self, names: &Rc<Process>) -> (u32, u32) {
        let label = names.label.as_ref().zip(u32::try_from(self.labels.len()).ok()).map_or(NONE, |(label, start)| {
            self.labels.extend([label, "\n"]);
            start
        });
        let shared = match **names {
            Process { pid: None, label: None, .. } => names.clone(),
            _ => Process { pid: None, ..(**names).clone() }.without_label().into(),
        };
        (self.kinds.insert_full(shared).0 as u32, label)
    }

    /// Asks `names_kept_by` of each process that has a name, with that and its slot. Of a process's several names, the
    /// first in the alphabet is kept.
    pub(super) fn add_kept_names(&mut self, mut names_kept_by: impl FnMut(&str, u64) -> Vec<(u64, Arc<str>)>) {
        for row in &self.rows {
            let keeper = self.kinds[row.kind as usize].name.as_ref().filter(|_| self.kept_names.len() < MAX_KEPT_NAMES);
            for (id, name) in keeper.map_or(Vec::new(), |keeper| names_kept_by(keeper, row.slot)) {
                let known = self.kept_names.entry(id).or_insert(name.clone());
                *known = name.min(known.clone());
            }
        }
    }

    /// The ids of the processes that others wait on.
    pub(super) fn referred_to(&self) -> HashSet<u64> {
        let callees = self.callees.iter().filter_map(Peer::id);
        let holders = self.gvl.values().filter_map(|gvl| if let GvlUse::Waits(holder) = gvl { *holder } else { None });
        callees.chain(holders).collect()
    }

    /// The index of the row of each of `ids`.
    pub(super) fn indices(&self, ids: &HashSet<u64>) -> HashMap<u64, usize> {
        self.rows
            .iter()
            .enumerate()
            .filter(|(_, row)| ids.contains(&row.id))
            .map(|(index, row)| (row.id, index))
            .collect()
    }

    /// All but the pid.
    pub fn names(&self, row: &Row) -> Process {
        let label = self.labels.get(row.label as usize..).and_then(|rest| rest.split_once('\n'));
        let kind = self.kind(row).clone();
        let name = kind.name.or_else(|| self.kept_names.get(&row.id).cloned());
        Process { name, label: label.map(|(label, _)| label.into()), ..kind }
    }

    /// The names that it shares with all of its [`Row::kind`].
    pub fn kind(&self, row: &Row) -> &Process {
        &self.kinds[row.kind as usize]
    }

    /// Root first.
    pub fn stack(&self, row: &Row) -> &[FrameId] {
        self.stacks.get_index(row.stack as usize).map_or(&[], |stack| stack)
    }

    /// The VM's own word, such as `waiting`.
    pub fn state(&self, row: &Row) -> &'static str {
        self.states[usize::from(row.state)]
    }

    /// Whom it is in a call to.
    pub fn callee(&self, row: &Row) -> Option<&Peer> {
        self.callees.get_index(row.callee as usize)
    }

    pub fn gvl(&self, row: &Row) -> Option<GvlUse> {
        self.gvl.get(&row.id).copied()
    }
}
