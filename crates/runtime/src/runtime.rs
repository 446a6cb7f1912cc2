//! Recognising a VM, and attaching to it.

use crate::{Describe, Inspect, RuntimeInfo, Symbolize, Trace};
use beamsight_offsets::TableError;
use beamsight_process::{Result, Target};
use std::any::Any;
use std::rc::Rc;

/// One kind of VM, such as the Erlang VM. The engine asks each runtime in turn whether a process is one of its own.
pub trait Runtime {
    fn info(&self) -> &'static RuntimeInfo;

    /// Finds the VM's structures in `target`, and validates their offsets. `None` if `target` is no VM of this kind.
    ///
    /// This is one attempt, which does not wait. The caller tries again after an error of the kind
    /// [`Mismatch`](beamsight_process::ErrorKind::Mismatch).
    fn attach(&self, target: &dyn Target) -> Result<Option<Box<dyn Vm>>>;

    /// The names of the offset tables that are compiled into this runtime, for `beamsight info`.
    fn built_in_tables(&self) -> Vec<String> {
        Vec::new()
    }

    /// The same runtime, with the offset table `json` in place of its built-in ones. `None` if the table is for another
    /// runtime.
    fn with_table(&self, _json: &str) -> Result<Option<Rc<dyn Runtime>>, TableError> {
        Ok(None)
    }

    /// Works out a VM's offsets from its memory alone, for `beamsight offsets`. `None` if the target is no VM of this
    /// kind.
    fn infer_table(&self, _target: &dyn Target, _hints: &InferenceHints) -> Result<Option<InferredTable>> {
        Ok(None)
    }

    /// Whether `name`, as a user typed it for `trace calls`, is spelt like a function of this runtime's language. A
    /// name that no runtime claims is taken for a C function.
    fn is_function_name(&self, _name: &str) -> bool {
        false
    }
}

/// One VM whose offsets have been validated. Any type that has the four traits is a `Vm`.
pub trait Vm: Describe + Symbolize + Inspect + Trace + Any {}

impl<T: Describe + Symbolize + Inspect + Trace + Any> Vm for T {}

/// The options of `beamsight offsets`.
#[derive(Clone, Debug, Default)]
pub struct InferenceHints {
    /// What to record as the table's source.
    pub source: String,
    /// For the Erlang VM: the reduction count of the process that purges code, as the user has read it. Inference looks
    /// for this value to find the field that holds reduction counts.
    pub purger_reductions: Option<u64>,
}

/// The result of [`Runtime::infer_table`].
pub struct InferredTable {
    /// The table, in the format that `--offsets` reads.
    pub json: String,
    /// What could not be inferred, and what is lost without it.
    pub notices: Vec<String>,
}
