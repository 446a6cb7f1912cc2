//! Writes a [`Profile`] in each of the file formats. Every format has its own module, and docs/formats.md describes
//! them.
//!
//! To add a format, write a module with a `write` function, add a variant to [`Format`] and to [`Format::ALL`], and
//! follow the compiler to [`Format::endings`], [`Format::shows_time`] and [`Profile::write`].

pub mod capture;
mod chrome;
mod firefox;
mod folded;
pub mod html;
pub mod otlp;
mod picture;
pub mod pprof;
mod speedscope;
mod svg;
mod view;

pub use view::{GroupBy, View};

use crate::model::{Difference, Profile};
use flate2::Compression;
use flate2::write::GzEncoder;
use std::io::{self, BufWriter, Write};

/// The limit on the summed lengths of the stacks of all places. Most formats repeat a stack for each origin that has
/// it, where a capture only refers to it, so a small capture could otherwise make a huge file.
const MAX_FRAMES: usize = 1 << 28;

/// The default level takes twice as long, for a tenth fewer bytes.
const COMPRESSION: Compression = Compression::new(2);

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Format {
    /// An interactive flame graph.
    Svg,
    /// One line for each stack: `root;...;leaf COUNT`.
    Folded,
    /// For `go tool pprof`, Parca and Pyroscope, with files, lines and labels.
    Pprof,
    /// For speedscope, with a profile for each thread.
    Speedscope,
    /// For the Firefox Profiler, with a timeline.
    Firefox,
    /// All that was recorded, for `beamsight report`.
    Capture,
    /// Chrome's trace events, for a trace of durations.
    Chrome,
    /// One page that opens offline, with a timeline, flame graphs and tables.
    Html,
}

impl Format {
    /// Every format.
    #[doc(hidden)]
    pub const ALL: [Self; 8] = [
        Self::Svg,
        Self::Folded,
        Self::Pprof,
        Self::Speedscope,
        Self::Firefox,
        Self::Capture,
        Self::Chrome,
        Self::Html,
    ];

    /// The endings of file names that choose this format. The first is the usual one.
    #[doc(hidden)]
    pub fn endings(self) -> &'static [&'static str] {
        match self {
            Format::Svg => &[".svg"],
            Format::Folded => &[".folded", ".txt", ".collapsed"],
            Format::Pprof => &[".pb.gz", ".pprof"],
            Format::Speedscope => &[".speedscope.json"],
            Format::Firefox => &[".json.gz"],
            Format::Chrome => &[".trace.json"],
            Format::Capture => &[".beamsight"],
            Format::Html => &[".html", ".htm"],
        }
    }

    /// Whether this format needs the time of each sample, and so the profile's timeline.
    #[doc(hidden)]
    pub fn shows_time(self) -> bool {
        match self {
            Format::Speedscope | Format::Firefox | Format::Capture | Format::Chrome | Format::Html => true,
            Format::Svg | Format::Folded | Format::Pprof => false,
        }
    }
}

impl Profile {
    /// Writes the profile to `out`. A capture has everything, whatever the view.
    pub fn write(&self, format: Format, view: View, out: &mut dyn Write) -> io::Result<()> {
        let frames = || self.sums().iter().map(|sum| self.stacks[sum.place.stack as usize].len()).sum::<usize>();
        // Folded text and pictures have limits of their own.
        if !matches!(format, Format::Capture | Format::Folded | Format::Svg | Format::Html) && frames() > MAX_FRAMES {
            return Err(io::Error::other(
                "its stacks have over 268 million frames, with their processes: choose svg, folded or capture",
            ));
        }
        match format {
            Format::Svg => svg::write(self, None, view, out),
            Format::Html => html::Page::of(self).write(view, out),
            Format::Folded => folded::write(self, view, out),
            Format::Pprof => compressed(out, |out| pprof::write(self, view, out)),
            Format::Speedscope => speedscope::write(self, view, out),
            Format::Firefox => compressed(out, |out| firefox::write(self, view, out)),
            Format::Chrome => chrome::write(self, out),
            Format::Capture => capture::Writer::start(out, self)?.finish(self, &self.in_order()).map(drop),
        }
    }

    /// Writes a flame graph of this profile, coloured by its `difference` from `old`.
    pub fn write_differential(
        &self,
        old: &Self,
        difference: &Difference,
        view: View,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        svg::write(self, Some((old, difference)), view, out)
    }
}

/// Compresses with gzip all that `content` writes, and sends it to `out`.
pub fn compressed(out: &mut dyn Write, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = BufWriter::new(GzEncoder::new(out, COMPRESSION));
    content(&mut buffer)?;
    buffer.into_inner().map_err(io::IntoInnerError::into_error)?.finish().map(drop)
}

#[cfg(test)]
mod tests;
