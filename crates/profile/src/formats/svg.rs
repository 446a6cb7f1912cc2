//! Writes an interactive flame graph, coloured by the kind of frame. The crate inferno draws it from folded lines.

use super::folded::Folded;
use super::palette::{Hue, LEGEND, hue};
use super::view::{View, Viewed};
use crate::model::{Frame, Measure, Profile};
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection, from_lines};
use std::io::{self, Write};

/// Replaces `;` in names while inferno splits stacks at that character. It is a Unicode noncharacter, which no frame's
/// name has.
const SEMICOLON: &str = "\u{fdd0}";

/// A bar is left out if it is narrower than the whole graph divided by the resolution. The first resolution that keeps
/// the folded lines within [`MAX_LINES_BYTES`] is used, or else the last, at which a bar is about a pixel.
const RESOLUTIONS: [u64; 4] = [10_000, 5000, 2500, 1250];
const MAX_LINES_BYTES: usize = 8 << 20;

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="80">
<text x="20" y="45" font-family="sans-serif">No samples: no VM ran while this was recorded.</text>
</svg>
"#;

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    if profile.samples == 0 {
        return out.write_all(EMPTY.as_bytes());
    }
    let viewed = Viewed::new(profile, view);
    let mut palette = PaletteMap::default();
    for frame in &viewed.frames.0 {
        palette.insert(frame.label(true).replace(';', SEMICOLON), colour(frame));
    }
    // The bar at the root.
    palette.insert("", Color { r: 200, g: 200, b: 200 });

    let mut options = Options::default();
    // Body recursion makes thin towers of a thousand frames. With the root at the bottom, they would fill the first
    // screen.
    options.direction = Direction::Inverted;
    options.title = profile.title();
    options.count_name = match profile.heading.measure {
        Measure::Cpu => "samples",
        Measure::Blocked | Measure::Wall | Measure::Duration => "µs",
        Measure::Bytes | Measure::Memory => "bytes",
        Measure::Count => "events",
    }
    .into();
    options.subtitle = (profile.heading.measure != Measure::Memory).then(|| LEGEND.into());
    options.bgcolors = Some(BackgroundColor::Grey);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.palette_map = Some(&mut palette);

    let folded = Folded::new(profile, &viewed, SEMICOLON)?;
    let total = folded.sums.iter().fold(0u64, |total, sum| total.saturating_add(sum.value));
    let [finer @ .., coarsest] = RESOLUTIONS.map(|resolution| total.div_ceil(resolution));
    let fitting = finer.into_iter().find_map(|min_width| wide_lines(&folded, min_width, MAX_LINES_BYTES));
    let lines = fitting.or_else(|| wide_lines(&folded, coarsest, usize::MAX)).unwrap_or_default();
    from_lines(&mut options, lines.lines(), RestoreSemicolons(out))
}

/// A bar of the graph whose width is still being summed.
struct Bar {
    /// As in [`Folded::stack`].
    frame: usize,
    width: u64,
    /// The part of the width that is in no line yet: the frame's own, and that of its callees which are too narrow.
    unwritten: u64,
}

/// The folded lines, without the bars that are narrower than `min_width`. The width of such a bar stays in its caller.
/// A bar at the root is always kept. `None` if the lines take more than `max_bytes`.
///
/// The stacks are sorted, so all that pass through one bar are adjacent. A bar is complete at the first stack without
/// it.
fn wide_lines(folded: &Folded, min_width: u64, max_bytes: usize) -> Option<String> {
    // The bars of the previous stack, root first.
    let mut open = Vec::<Bar>::new();
    let mut lines = String::new();
    let stacks = folded.sums.iter().map(|sum| (Vec::from_iter(folded.stack(sum.place)), sum.value));
    // An empty stack at the end completes all bars.
    for (stack, value) in stacks.chain([(Vec::new(), 0)]) {
        let shared = open.iter().zip(&stack).take_while(|(bar, frame)| bar.frame == **frame).count();
        while open.len() > shared {
            let bar = open.pop()?;
            let is_shown = bar.width >= min_width || open.is_empty();
            if is_shown && bar.unwritten > 0 {
                lines += &folded.line(open.iter().map(|caller| caller.frame).chain([bar.frame]), bar.unwritten);
                lines.push('\n');
            }
            if let Some(caller) = open.last_mut() {
                caller.width = caller.width.saturating_add(bar.width);
                if !is_shown {
                    caller.unwritten = caller.unwritten.saturating_add(bar.width);
                }
            }
            if lines.len() > max_bytes {
                return None;
            }
        }
        open.extend(stack[shared..].iter().map(|&frame| Bar { frame, width: 0, unwritten: 0 }));
        if let Some(leaf) = open.last_mut() {
            leaf.width = value;
            leaf.unwritten = value;
        }
    }
    Some(lines)
}

/// Turns each [`SEMICOLON`] back into `;`. inferno writes each text in one call, so no character is split between two.
struct RestoreSemicolons<'a>(&'a mut dyn Write);

impl Write for RestoreSemicolons<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(String::from_utf8_lossy(bytes).replace(SEMICOLON, ";").as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The frame's kind gives the hue. Its name gives the shade, so that neighbours of one kind can be told apart.
fn colour(frame: &Frame) -> Color {
    let shade = (crc32fast::hash(frame.name.as_bytes()) % 36) as u8;
    let (r, g, b) = match hue(frame.kind) {
        Hue::Green => (90, 195, 90),
        Hue::Red => (219, 105, 115),
        Hue::Teal => (80, 185, 190),
        Hue::Yellow => (219, 200, 80),
        Hue::Orange => (219, 130, 45),
        Hue::Purple => (170, 115, 205),
        Hue::Grey => (170, 170, 170),
        Hue::Blue => (120, 160, 215),
    };
    Color { r: r + shade, g: g + shade, b: b + shade }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;

    #[test]
    fn a_narrow_frame_is_counted_in_its_caller() {
        let mut profile = Profile::default();
        for stack in ["a b c", "a b d", "a b d", "a e", "a", "f g"] {
            let stack =
                Vec::from_iter(stack.split(' ').map(|name| profile.frames.named(Kind::function("erlang"), name)));
            profile.add_named(&stack, None);
        }
        let viewed = Viewed::new(&profile, View::default());
        let lines =
            |min_width, max_bytes| wide_lines(&Folded::new(&profile, &viewed, "").unwrap(), min_width, max_bytes);
        assert_eq!(lines(1, 100).unwrap(), "a;b;c 1\na;b;d 2\na;e 1\na 1\nf;g 1\n");
        assert_eq!(lines(2, 100).unwrap(), "a;b;d 2\na;b 1\na 2\nf 1\n");
        assert_eq!(lines(2, 10), None);
    }
}
