//! Reading another process: its memory, its mappings, its threads and its files. Nothing here writes to it.
//!
//! Everything above this crate reads through [`Memory`] and [`Target`], and so works alike on a [`LiveProcess`], a
//! [`Core`] and a [`Snapshot`]. The crate also has the [`Error`] that all of beamsight shares.

pub mod clock;
mod core_file;
mod error;
mod gathered;
mod live;
mod mappings;
mod memory;
mod privileges;
mod read_budget;
mod resident;
mod segments;
mod snapshot;
mod target;
pub mod user_rights;

pub use core_file::{Core, CoreError};
pub use error::{Error, ErrorKind, Failed, ProcessError, Result, errno};
pub use gathered::{Gathered, Overlay};
pub use live::{Cgroups, CpuQuota, LiveProcess, Placement, Pod, SchedulerTimes, ThreadWatch};
pub use mappings::{Backing, Mappings, Region};
pub use memory::{CachedMemory, Image, Memory, ReadError};
pub use privileges::{Privilege, has_seccomp_filter, why_denied};
pub use read_budget::{BoundedFile, BudgetedMemory, ReadBudget};
pub use resident::{CgroupMemory, PrivatePages, Residency};
pub use segments::{Globals, SegmentChunk, Segments};
pub use snapshot::Snapshot;
pub use target::{BlockedThread, Crash, Target, signal_name};
