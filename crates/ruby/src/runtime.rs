//! The [`Runtime`] that recognises a CRuby process and attaches to it.

use crate::attach::program::Program;
use crate::attach::try_attach;
use crate::error::RubyError;
use crate::info::INFO;
use crate::resolve::RubyVm;
use beamsight_offsets::{TableError, ruby::Table};
use beamsight_process::{Result, Target};
use beamsight_runtime::{InferenceHints, InferredTable, Runtime, RuntimeInfo, Vm};
use std::rc::Rc;

/// The CRuby runtime. By default it uses the offset tables that are built in.
#[derive(Default)]
pub struct Ruby {
    /// The table that the user gave with `--offsets`, which replaces all the built-in tables.
    table: Option<Table>,
}

impl Runtime for Ruby {
    fn info(&self) -> &'static RuntimeInfo {
        &INFO
    }

    fn attach(&self, target: &dyn Target) -> Result<Option<Box<dyn Vm>>> {
        let attached = try_attach(target, self.table.as_ref())?;
        Ok(attached.map(|attached| Box::new(RubyVm::new(attached)) as Box<dyn Vm>))
    }

    fn built_in_tables(&self) -> Vec<String> {
        Table::built_in().iter().map(Table::name).collect()
    }

    fn with_table(&self, json: &str) -> Result<Option<Rc<dyn Runtime>>, TableError> {
        match Table::parse(json) {
            Err(TableError::Runtime(..)) => Ok(None),
            table => Ok(Some(Rc::new(Self { table: Some(table?) }))),
        }
    }

    fn infer_table(&self, target: &dyn Target, _: &InferenceHints) -> Result<Option<InferredTable>> {
        match Program::find(target, &target.mappings()?) {
            Some(_) => Err(RubyError::NoInference.into()),
            None => Ok(None),
        }
    }
}
