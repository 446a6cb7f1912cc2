//! An interactive flame graph, coloured by the kind of code.

use super::folded::Folded;
use super::palette::{Hue, LEGEND, hue};
use super::view::{Shown, View};
use crate::model::{Frame, Measure, Profile};
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection, from_lines};
use std::io::{self, Write};

/// Stands for `;` while inferno splits stacks. It is a noncharacter, which no frame's name has.
const SEMICOLON: &str = "\u{fdd0}";

/// Frames are left out that have less than one part in this many of the whole. The first that keeps the
/// graph within [`LINES_BYTES`] is used, or else the last, which is about a pixel.
const NARROWEST: [u64; 4] = [10_000, 5000, 2500, 1250];
const LINES_BYTES: usize = 8 << 20;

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

    let folded = Folded::new(profile, &shown, SEMICOLON)?;
    let total = folded.sums.iter().fold(0u64, |total, &(_, sum)| total.saturating_add(sum));
    let [finer @ .., coarsest] = NARROWEST.map(|parts| total.div_ceil(parts));
    let fitting = finer.into_iter().find_map(|least| wide_lines(&folded, least, LINES_BYTES));
    let lines = fitting.or_else(|| wide_lines(&folded, coarsest, usize::MAX)).unwrap_or_default();
    from_lines(&mut options, lines.lines(), Semicolons(out))
}

/// The folded lines of the frames that have at least `least`. `None` if they take more than `room` bytes.
fn wide_lines(folded: &Folded, least: u64, room: usize) -> Option<String> {
    /// A frame of the last stack: what it has in all, and what no line above it has.
    struct Open(usize, u64, u64);
    let (mut open, mut lines) = (Vec::<Open>::new(), String::new());
    let stacks = folded.sums.iter().map(|&(place, sum)| (Vec::from_iter(folded.stack(place)), sum));
    for (stack, sum) in stacks.chain([(Vec::new(), 0)]) {
        let shared = open.iter().zip(&stack).take_while(|(open, frame)| open.0 == **frame).count();
        while open.len() > shared {
            let Open(frame, all, own) = open.pop()?;
            let is_shown = all >= least || open.is_empty();
            if is_shown && own > 0 {
                lines.extend([&folded.line(open.iter().map(|it| it.0).chain([frame]), own), "\n"]);
            }
            if let Some(Open(_, parents, parents_own)) = open.last_mut() {
                *parents = parents.saturating_add(all);
                *parents_own = parents_own.saturating_add(if is_shown { 0 } else { all });
            }
            (lines.len() <= room).then_some(())?;
        }
        open.extend(stack[shared..].iter().map(|&frame| Open(frame, 0, 0)));
        open.last_mut().into_iter().for_each(|leaf| *leaf = Open(leaf.0, sum, sum));
    }
    Some(lines)
}

/// Puts them back. inferno writes each text whole.
struct Semicolons<'a>(&'a mut dyn Write);

impl Write for Semicolons<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(String::from_utf8_lossy(bytes).replace(SEMICOLON, ";").as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The kind gives the hue, and the name a shade, so that neighbours can be told apart.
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
        let shown = Shown::new(&profile, View::default());
        let lines = |least, room| wide_lines(&Folded::new(&profile, &shown, "").unwrap(), least, room);
        assert_eq!(lines(1, 100).unwrap(), "a;b;c 1\na;b;d 2\na;e 1\na 1\nf;g 1\n");
        assert_eq!(lines(2, 100).unwrap(), "a;b;d 2\na;b 1\na 2\nf 1\n");
        assert_eq!(lines(2, 10), None);
    }
}
