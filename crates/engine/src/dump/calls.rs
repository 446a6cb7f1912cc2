//! A sweep for who waits on whom. It reads the vitals of every process, and the rest only of those that may be in a call.

use super::{Rows, deadlocks};
use crate::attached::AttachedVm;
use crate::sweep::{Meanwhile, PAGES_PER_STEP, ProcessReader};
use beamsight_process::{ProcessError, Result, Target};
use beamsight_profile::Frames;
use beamsight_runtime::{Activity, Peer};
use foldhash::{HashMap, HashSet};

const BATCH: usize = 128;
/// Of the runnable processes all of the first so many are read, and then one in so many.
const RUNNABLE_SAMPLE: u64 = 64;

pub(crate) struct Waiting {
    /// The callers and their callees, some processes that are not waiting, and those that were asked for.
    pub rows: Rows,
    /// By id, the row of each callee and of each process that was asked for.
    pub indices: HashMap<u64, usize>,
    pub deadlocks: Vec<Vec<usize>>,
    pub processes: u64,
    pub runnable: u64,
}

impl Waiting {
    /// `wanted` are the ids of processes that are to have a row in any case.
    pub fn read<T: Target>(
        vm: &mut AttachedVm<T>,
        reader: &mut ProcessReader,
        frames: &mut Frames,
        wanted: &[u64],
        meanwhile: Meanwhile<T>,
    ) -> Result<Self> {
        let (mut rows, mut processes, mut runnable) = (Rows::default(), 0, 0);
        let pages = reader.table.page_count();
        for first in (0..pages).step_by(PAGES_PER_STEP as usize) {
            let entries = reader.table.list(&vm.target, first..pages.min(first + PAGES_PER_STEP));
            for batch in entries.ok_or(ProcessError::Exited(vm.target.pid()))?.chunks(BATCH) {
                let vitals = reader.table.vitals(&vm.target, &Vec::from_iter(batch.iter().map(|entry| entry.address)));
                let chosen = batch.iter().zip(vitals).filter_map(|(entry, vitals)| {
                    let vitals = vitals?;
                    processes += 1;
                    runnable += u64::from(vitals.activity == Activity::Runnable);
                    let is_chosen = match vitals.activity {
                        Activity::Waiting => !vitals.is_surely_in_no_call,
                        Activity::Runnable => runnable < RUNNABLE_SAMPLE || runnable % RUNNABLE_SAMPLE == 0,
                        Activity::Running | Activity::OnThread => true,
                    };
                    (is_chosen || wanted.contains(&vitals.id)).then_some((entry.slot, entry.address))
                });
                let (slots, addresses): (Vec<_>, Vec<_>) = chosen.unzip();
                for (slot, reading) in slots.into_iter().zip(reader.read(vm, &addresses, None, frames)) {
                    let reading = reading.filter(|it| {
                        it.call.is_some() || it.vitals.activity != Activity::Waiting || wanted.contains(&it.vitals.id)
                    });
                    reading.iter().for_each(|reading| rows.push(slot, reading));
                }
                meanwhile(vm, reader, frames);
            }
        }

        let ids = HashSet::from_iter(rows.referred_to().into_iter().chain(wanted.iter().copied()));
        let known = rows.indices(&ids);
        let unread = rows.iter().filter_map(|row| match rows.callee(row) {
            Some(&Peer::Process { id, slot }) if !known.contains_key(&id) => Some((id, slot)),
            _ => None,
        });
        for (id, slot) in HashSet::from_iter(unread) {
            reader.read_by_id(vm, id, slot, frames).iter().for_each(|(_, reading)| rows.push(slot, reading));
            meanwhile(vm, reader, frames);
        }
        let mut indices = rows.indices(&ids);
        let deadlocks = deadlocks::find(&mut rows, &mut indices, reader, vm, frames);
        Ok(Self { rows, indices, deadlocks, processes, runnable })
    }
}
