//! The stable part of a profile.

use beamsight_profile::{Format, View};
use std::io::{self, Write};

/// What a recording found: stacks, whose they were, and how often each was seen.
#[derive(Default)]
pub struct Profile(pub(crate) beamsight_profile::Profile);

impl Profile {
    /// How many samples the profile holds.
    pub fn samples(&self) -> u64 {
        self.0.samples
    }

    /// Writes the profile to `out`. A capture has everything, whatever the view.
    pub fn write(&self, format: Format, view: View, out: &mut dyn Write) -> io::Result<()> {
        self.0.write(format, view, out)
    }
}
