//! Whose code each function is, by which pictures are coloured.

use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A unit in which code is shipped: an OTP application, or a gem.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Package {
    pub name: Arc<str>,
    pub tier: Tier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// The user's own code.
    Own,
    Library,
    /// What comes with the language.
    Platform,
}

impl Package {
    pub fn new(name: &str, tier: Tier) -> Self {
        Self { name: super::printable(name).into(), tier }
    }
}

/// By the name of the function.
pub type Packages = foldhash::HashMap<Arc<str>, Package>;
