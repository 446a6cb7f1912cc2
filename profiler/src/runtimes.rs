//! The one list of runtimes. No other code names any of them, outside their own crates, walks and offset tables.

use beamsight_engine::registry::Registry;
use std::rc::Rc;

/// Every runtime, in the order in which they are tried on a process.
pub fn runtimes() -> Registry {
    Registry::new(vec![
        // One line for each.
        Rc::new(beamsight_beam::Beam::default()),
        Rc::new(beamsight_ruby::Ruby::default()),
    ])
}
