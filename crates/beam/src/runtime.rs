//! The Erlang VM as a [`Runtime`].

use crate::attach::{Hints, Tables, try_attach};
use crate::info::INFO;
use crate::resolve::BeamVm;
use crate::spellings::is_erlang_function;
use beamsight_offsets::{Table, TableError};
use beamsight_process::{Result, Target};
use beamsight_runtime::{InferenceHints, InferredTable, Runtime, RuntimeInfo, Vm};
use std::rc::Rc;

/// Recognises Erlang VMs and attaches to them. By default it uses the built-in offset tables.
pub struct Beam {
    tables: Tables,
}

impl Default for Beam {
    fn default() -> Self {
        Self { tables: Tables::BuiltIn(Table::built_in()) }
    }
}

impl Runtime for Beam {
    fn info(&self) -> &'static RuntimeInfo {
        &INFO
    }

    fn attach(&self, target: &dyn Target) -> Result<Option<Box<dyn Vm>>> {
        let attached = try_attach(target, &self.tables, Hints::default())?;
        Ok(attached.map(|attached| Box::new(BeamVm::new(attached)) as _))
    }

    fn built_in_tables(&self) -> Vec<String> {
        Table::built_in().iter().map(Table::name).collect()
    }

    fn with_table(&self, json: &str) -> Result<Option<Rc<dyn Runtime>>, TableError> {
        match Table::parse(json) {
            Err(TableError::Runtime(..)) => Ok(None),
            table => Ok(Some(Rc::new(Self { tables: Tables::Only(table?) }))),
        }
    }

    fn infer_table(&self, target: &dyn Target, hints: &InferenceHints) -> Result<Option<InferredTable>> {
        let attached = try_attach(target, &Tables::Infer, Hints { purger_reductions: hints.purger_reductions })?;
        Ok(attached.map(|attached| InferredTable {
            json: attached.inferred_table(target, hints.source.clone()).to_json(),
            // The first notice only says that inference took place.
            notices: attached.notices.into_iter().skip(1).collect(),
        }))
    }

    fn is_function_name(&self, name: &str) -> bool {
        is_erlang_function(name)
    }
}
