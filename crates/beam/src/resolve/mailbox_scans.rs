//! Decides whether a sample in the loop of a `receive` is a `[mailbox scan]`.
//!
//! Most of that loop also runs once for a message that matches, so being in it proves nothing. Only its last block, the
//! *skip*, runs for passed messages alone. So the loop's other samples count as a scan while a fair share of its recent
//! samples have been in the skip.

use crate::code::Receive;
use foldhash::HashMap;

/// A sample in the skip vouches for this many in the rest of the loop. Over a long queue, nearly all of a scan's time
/// goes to cache misses there.
const VOUCHED_FOR: u32 = 64;
/// The limit on that credit, so that a `receive` which has stopped scanning soon stops being marked.
const MAX_CREDIT: u32 = 4 * VOUCHED_FOR;
/// The table is emptied when it has this many loops.
const MAX_LOOPS: usize = 4096;

/// By the address of a loop's head.
#[derive(Default)]
pub(super) struct MailboxScans(HashMap<u64, Credit>);

struct Credit {
    /// How many more of the loop's samples count as a scan.
    samples: u32,
    /// The pid of the only process that has earned it. `None` if several have, and it then holds for any process.
    process: Option<u64>,
}

impl MailboxScans {
    /// Takes a sample of the process `pid` at `address`, which is in the loop of `receive`.
    pub fn is_scan(&mut self, receive: &Receive, address: u64, pid: u64) -> bool {
        if !receive.is_skipping(address) {
            let credit = self.0.get_mut(&receive.head.start);
            let credit = credit.filter(|credit| credit.samples > 0 && credit.process.is_none_or(|only| only == pid));
            return credit.map(|credit| credit.samples -= 1).is_some();
        }
        if self.0.len() >= MAX_LOOPS {
            self.0.clear();
        }
        let credit = self.0.entry(receive.head.start).or_insert(Credit { samples: 0, process: None });
        credit.process = Some(pid).filter(|_| credit.samples == 0 || credit.process == Some(pid));
        credit.samples = (credit.samples + VOUCHED_FOR).min(MAX_CREDIT);
        true
    }
}
