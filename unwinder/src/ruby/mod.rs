//! The data of a CRuby's walk: its configuration, its state and its part of a record. The steps that use them are in
//! `steps/ruby/`.

mod config;
pub(crate) mod cursors;
pub(crate) mod examine;
mod locks;
mod record;

pub use config::{Code, Config, MAX_THREAD_BYTES};
pub use examine::{Examined, Scratch, examine};
pub use locks::{Locks, ThreadState};
pub use record::{FRAME_WORDS, Frame, Head, LEAF_FRAMES, MAX_FRAMES, ROOT_FRAMES, flag};
