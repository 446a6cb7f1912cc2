//! CRuby: finding its structures, and turning its control frames into frames as Ruby 3.4 prints them.

pub mod attach;
mod classes;
mod code;
mod error;
mod forks;
mod info;
mod lines;
mod objects;
mod resolve;
mod runtime;
mod threads;
mod top_frame;
mod vm;

pub use resolve::RubyVm;
pub use runtime::Ruby;
