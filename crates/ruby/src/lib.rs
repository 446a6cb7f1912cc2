//! CRuby support: finds a running Ruby's structures, and names its control frames as Ruby 3.4's backtraces do.
//!
//! [`Ruby`] recognises a process and [attaches](attach) to it. The result is a [`RubyVm`], which the engine uses
//! through the traits of `beamsight_runtime` (see `vm.rs`). The walk that copies the control frames is in
//! `beamsight_unwinder`.
//!
//! The crate uses Ruby's own words:
//!
//! | Word | Meaning |
//! |---|---|
//! | execution context | One fiber's VM stack and newest control frame. A thread runs one context at a time. |
//! | control frame | One call on the VM stack. It has an iseq, a pc in that iseq, and an environment. |
//! | iseq | Instruction sequence: the bytecode of a method, block or script. Its *body* has its path and lines. |
//! | method entry | Joins a method's *definition* to the class or module that owns the method. |
//! | `ID` | The number of an interned name, such as a method's. |
//! | GVL | The lock that a thread must hold to run Ruby code. From 3.0 each Ractor has its own. |
//!
//! A *fingerprint* is our word: a hash that tells code apart from other code that later takes the same addresses. See
//! [`beamsight_unwinder::ruby::examine`].

pub mod attach;
mod classes;
mod code;
mod error;
mod fibers;
mod forks;
mod gems;
mod identity;
mod info;
mod lines;
mod objects;
mod readings;
mod resolve;
mod runtime;
mod threads;
mod top_frame;
mod vm;

pub use resolve::RubyVm;
pub use runtime::Ruby;
