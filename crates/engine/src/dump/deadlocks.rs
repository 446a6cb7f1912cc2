//! Finds the rings of processes that are each in a call to the next.
//!
//! A sweep reads one process after another, so calls that never overlapped can look like a ring. Each ring is therefore
//! read twice more. If each member is in the same call both times, all those calls were under way in between.

use super::Rows;
use crate::attached::AttachedVm;
use crate::sweep::ProcessReader;
use beamsight_process::Target;
use beamsight_profile::Frames;
use beamsight_runtime::{Activity, Reading};
use foldhash::{HashMap, HashSet};
use std::cmp::Reverse;
use std::time::Duration;

/// A stuck server still wakes for each new message, to pass over it. It is read this often, this far apart, in the hope
/// of finding it waiting.
const ATTEMPTS: usize = 10;
const PAUSE: Duration = Duration::from_micros(300);
/// At most this many callees get those further readings.
const MAX_READ_AGAIN: usize = 64;

/// Returns each ring as indices of rows. `indices` has the row of each callee, and is kept complete.
pub(super) fn find(
    rows: &mut Rows,
    indices: &mut HashMap<u64, usize>,
    reader: &mut ProcessReader,
    vm: &mut AttachedVm<impl Target>,
    frames: &mut Frames,
) -> Vec<Vec<usize>> {
    let mut when_waiting = |rows: &Rows, index: usize| {
        let attempt = |attempt| {
            std::thread::sleep(if attempt == 0 { Duration::ZERO } else { PAUSE });
            reader.read_by_id(vm, rows[index].id, rows[index].slot, frames).map(|(_, reading)| reading)
        };
        (0..ATTEMPTS).map_while(attempt).find(|reading| reading.vitals.activity == Activity::Waiting)
    };

    let is_awake = |&index: &usize| matches!(rows[index].activity, Activity::Running | Activity::Runnable);
    let mut awake = Vec::from_iter(indices.values().copied().filter(is_awake));
    // A stuck server that keeps waking has a queue that keeps growing.
    awake.sort_unstable_by_key(|&index| (Reverse(rows[index].sizes().message_queue_len), index));
    for index in awake.into_iter().take(MAX_READ_AGAIN) {
        if let Some(reading) = when_waiting(rows, index).filter(|reading| reading.call.is_some()) {
            rows.replace(index, &reading);
        }
    }
    let new_callees = HashSet::from_iter(rows.referred_to().into_iter().filter(|id| !indices.contains_key(id)));
    indices.extend(rows.indices(&new_callees));

    let callee = |index: usize| indices.get(&rows.callee(&rows[index])?.id()?).copied();
    let mut starts = Vec::from_iter(indices.values().copied());
    starts.sort_unstable();
    let mut rings = rings(&starts, callee);
    rings.retain(|ring| {
        let mut call = |&index: &usize| {
            let Reading { call, .. } = when_waiting(rows, index)?;
            call.filter(|call| Some(&call.callee) == rows.callee(&rows[index]))
        };
        let first: Option<Vec<_>> = ring.iter().map(&mut call).collect();
        first.is_some() && first == ring.iter().map(call).collect()
    });
    rings
}

/// The cycles that can be reached from `starts`, in a graph whose nodes have at most one successor each.
fn rings(starts: &[usize], next: impl Fn(usize) -> Option<usize>) -> Vec<Vec<usize>> {
    let mut seen = HashSet::default();
    let mut rings = Vec::new();
    for &start in starts {
        let path =
            Vec::from_iter(std::iter::successors(Some(start), |&node| next(node)).take_while(|&it| seen.insert(it)));
        let end = path.last().and_then(|&last| next(last));
        rings.extend(path.iter().position(|&node| Some(node) == end).map(|first| path[first..].to_vec()));
    }
    rings
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_ring_is_found_once_and_without_those_that_only_wait_on_it() {
        let next = [Some(1), Some(2), Some(3), Some(1), Some(2), Some(6), None, Some(8), Some(7)];
        assert_eq!(super::rings(&Vec::from_iter(0..9), |node| next[node]), [vec![1, 2, 3], vec![7, 8]]);
    }
}
