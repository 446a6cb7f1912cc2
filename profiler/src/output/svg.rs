//! An interactive flame graph, coloured by the kind of code.

use super::folded;
use super::view::{Shown, View};
use crate::profile::{Frame, Kind, Measure, Profile};
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection, from_lines};
use std::io::{self, Write};

/// Stands for `;` while inferno splits stacks. It is a noncharacter, which no frame's name has.
const SEMICOLON: &str = "\u{fdd0}";

const LEGEND: &str = "green: Erlang · red: Ruby · teal: JIT fragment · yellow: native · orange: kernel · purple: GC";

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="80">
<text x="20" y="45" font-family="sans-serif">No samples: no VM ran while this was recorded.</text>
</svg>
"#;

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    if profile.samples == 0 {
        return out.write_all(EMPTY.as_bytes());
    }
    let (shown, mut palette) = (Shown::new(profile, view), PaletteMap::default());
    for frame in &shown.frames.0 {
        palette.insert(frame.label(true).replace(';', SEMICOLON), colour(frame));
    }
    // The bar at the root.
    palette.insert("", Color { r: 200, g: 200, b: 200 });

    let mut options = Options::default();
    // Body recursion makes thin towers of a thousand frames. With the root at the bottom, they would fill the first screen.
    options.direction = Direction::Inverted;
    options.title = profile.title();
    options.count_name = match profile.heading.measure {
        Measure::Cpu => "samples",
        Measure::Blocked | Measure::Duration => "µs",
        Measure::Bytes => "bytes",
        Measure::Count => "events",
    }
    .into();
    options.subtitle = Some(LEGEND.into());
    options.bgcolors = Some(BackgroundColor::Grey);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.palette_map = Some(&mut palette);

    let mut svg = Vec::new();
    let lines = folded::lines(profile, &shown, SEMICOLON)?;
    from_lines(&mut options, lines.iter().map(String::as_str), &mut svg).map_err(io::Error::other)?;
    out.write_all(String::from_utf8_lossy(&svg).replace(SEMICOLON, ";").as_bytes())
}

/// The kind gives the hue, and the name a shade, so that neighbours can be told apart.
fn colour(frame: &Frame) -> Color {
    let shade = (crc32fast::hash(frame.name.as_bytes()) % 36) as u8;
    let (r, g, b) = match frame.kind {
        Kind::Erlang => (90, 195, 90),
        Kind::Ruby => (219, 105, 115),
        Kind::Fragment => (80, 185, 190),
        Kind::Native => (219, 200, 80),
        Kind::Kernel => (219, 130, 45),
        Kind::Collection => (170, 115, 205),
        Kind::Marker | Kind::NativeMarker => (170, 170, 170),
        Kind::Group => (120, 160, 215),
    };
    Color { r: r + shade, g: g + shade, b: b + shade }
}
