//! Symbolizes kernel addresses.

mod kallsyms;

pub use kallsyms::Kallsyms;

use beamsight_profile::{FrameId, Frames, Kind, UNKNOWN};
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// For this long after they were named, modules and eBPF programs are assumed not to have moved.
const NAME_LIFETIME: Duration = Duration::from_secs(60);

/// Asks the kernel for the name of the function at an address.
pub type Lookup = Box<dyn FnMut(u64) -> Option<String>>;

/// The default value names every address `[unknown]`.
pub enum KernelSymbols {
    /// Only the addresses that samples have are named.
    OnDemand { lookup: Lookup, frames: HashMap<u64, FrameId>, since: Instant },
    /// Listing all symbols takes over a tenth of a second.
    Listed(Box<Kallsyms>),
}

impl Default for KernelSymbols {
    fn default() -> Self {
        Self::Listed(Box::default())
    }
}

impl KernelSymbols {
    pub fn on_demand(lookup: Lookup) -> Self {
        Self::OnDemand { lookup, frames: HashMap::default(), since: Instant::now() }
    }

    /// Whether the kernel hides its names from this process.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Listed(listed) if listed.is_empty())
    }

    /// Forgets all frame ids. Call it when the [`Frames`] that they index is replaced.
    pub fn forget_frames(&mut self) {
        match self {
            Self::OnDemand { frames, since, .. } => {
                frames.clear();
                *since = Instant::now();
            }
            Self::Listed(listed) => listed.forget_frames(),
        }
    }

    /// Appends the frames of a kernel stack to `stack`, root first. `addresses` is leaf first.
    pub fn push_frames(&mut self, addresses: &[u64], frames: &mut Frames, stack: &mut Vec<FrameId>) {
        if !addresses.is_empty() && matches!(self, Self::OnDemand { since, .. } if since.elapsed() > NAME_LIFETIME) {
            self.forget_frames();
        }
        stack.extend(addresses.iter().rev().map(|&address| {
            match self {
                Self::OnDemand { lookup, frames: known, .. } => *known
                    .entry(address)
                    .or_insert_with(|| frames.named(Kind::Kernel, lookup(address).as_deref().unwrap_or(UNKNOWN))),
                Self::Listed(listed) => listed.frame(address, frames),
            }
        }));
    }
}
