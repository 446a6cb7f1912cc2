//! What the walk of a Ruby is told, what it keeps, and what it reports. Its steps are in `steps/ruby/`.

mod config;
pub(crate) mod cursors;
pub(crate) mod examine;
mod locks;
mod record;

pub use config::{Code, Config, MAX_THREAD_BYTES};
pub use examine::{Examined, Scratch, examine};
pub use locks::{Locks, ThreadState};
pub use record::{FRAME_WORDS, Frame, Head, LEAF_FRAMES, MAX_FRAMES, ROOT_FRAMES, flag};
