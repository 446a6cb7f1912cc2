//! The kernel's half of a Ruby sample: find the thread's execution context, copy its control frames, and
//! give each a fingerprint. User space then names each frame once, from code with the same fingerprint.

mod enter;
mod examine;
mod gather;
mod locks;
mod record;
mod stamp;
mod vm;

pub(crate) use enter::{enter, enter_suspended};
pub use examine::{Examined, Scratch, examine};
pub(crate) use gather::gather;
pub use gather::{LEAF_FRAMES, ROOT_FRAMES};
pub use locks::{Locks, ThreadState};
pub use record::{FRAME_WORDS, Fork, Frame, Head, MAX_FRAMES, flag};
pub(crate) use stamp::stamp;
pub use vm::{Code, MAX_THREAD_BYTES, Vm};

/// The state of a walk between its programs.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursor {
    gather: gather::Cursor,
    /// How many frames have their fingerprints.
    stamped: u64,
    epochs: stamp::Epochs,
    /// In the search through the list of threads.
    thread: u64,
}
