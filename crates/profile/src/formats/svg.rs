//! Writes an interactive flame graph. `web/flame-svg.js` adds zooming and searching, and the picture is whole without it.
//!
//! It is drawn here, and not by a library, because those cut a name at one end, and know no legend.

use super::picture::{Colour, FIT_SCRIPT, Picture, ROOT, fit};
use super::view::View;
use crate::model::{Difference, Measure, Profile};
use html_escape::encode_text;
use indicatif::HumanCount;
use std::io::{self, Write};

const SCRIPT: &str = include_str!("web/flame-svg.js");
const STYLE: &str = "text{font:12px monospace;fill:#111}#heading{font:16px sans-serif}#bars g,.control{cursor:pointer}\
    #bars rect{stroke:#fafafa;stroke-width:.5}.control{fill:#0b57d0}.above{opacity:.5}.hidden{display:none}\
    .match rect{fill:#e858e8}";

// In pixels. Widths are shares of the window, and names are first fitted for a window of this width.
const WIDTH: f64 = 1200.0;
const CHARACTER: f64 = 7.3;
const ROW: usize = 17;
const PADDING: f64 = 4.0;

/// A bar is left out if it is narrower than the whole graph divided by the resolution. The first resolution that gives at
/// most [`MAX_BARS`] is used, or else the last, at which a bar is about a pixel.
const RESOLUTIONS: [u64; 4] = [10_000, 5000, 2500, 1250];
const MAX_BARS: usize = 40_000;

const UNCHANGED: Colour = [215, 215, 215];
const MORE: Colour = [250, 95, 80];
const LESS: Colour = [85, 150, 250];

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="80">
<text x="20" y="45" font-family="sans-serif">No samples: no VM ran while this was recorded, or nothing was selected.</text>
</svg>
"#;

/// One node that is wide enough to be drawn.
#[derive(Debug, PartialEq)]
struct Bar {
    node: u32,
    depth: usize,
    /// In the unit of the widths.
    left: u64,
}

/// An older recording to colour the bars by.
pub(super) type Base<'a> = (&'a Profile, &'a Difference);

pub(super) fn write(profile: &Profile, base: Option<Base>, view: View, out: &mut dyn Write) -> io::Result<()> {
    if profile.samples == 0 {
        return out.write_all(EMPTY.as_bytes());
    }
    let mut picture = Picture::new(view);
    let sums = sums(&mut picture, profile);
    let comparison = base.map(|(old, difference)| Comparison::new(&mut picture, profile, old, difference));
    let (measure, width) = (profile.heading.measure, |node: u32| sums.get(node as usize).map_or(0, |sum| sum.weight));
    let whole = width(ROOT).max(1);
    let [finer @ .., coarsest] = RESOLUTIONS.map(|resolution| whole.div_ceil(resolution));
    let is_few = |least: &u64| sums.iter().filter(|sum| sum.weight >= *least).count() <= MAX_BARS;
    let bars = lay_out(&picture, &sums, finer.into_iter().find(is_few).unwrap_or(coarsest));

    let legend = match comparison {
        Some(_) => [(MORE, "more than before"), (LESS, "less"), (UNCHANGED, "the same, within sampling error")]
            .map(|(colour, text)| (colour, text.into()))
            .into(),
        None if measure == Measure::Memory => Vec::new(),
        None => picture.legend(bars[1..].iter().map(|bar| (picture.nodes[bar.node as usize].look, width(bar.node)))),
    };
    let (legend, top) = draw_legend(&legend);
    let height = top + ROW * (bars.iter().map(|bar| bar.depth).max().unwrap_or(0) + 2);
    let title = profile.title() + if comparison.is_some() { ", against an earlier recording" } else { "" };
    write!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{height}"><style>{STYLE}</style>
<rect width="100%" height="100%" fill="#fafafa"/><text id="heading" x="10" y="22">{}</text>
<text id="search" class="control hidden" x="99%" y="22" text-anchor="end">Search</text>
{legend}<text id="details" x="10" y="{}"> </text>
<svg id="bars" x="1%" y="{top}" width="98%">
"##,
        encode_text(&title),
        top - 7,
    )?;

    let (all, mut drawn) = (["all".to_owned()], crate::model::Interned::default());
    for &Bar { node, depth, left } in &bars {
        let look = picture.looks.get_index(picture.nodes[node as usize].look as usize).map(|(_, look)| look);
        let spellings = look.map_or(&all[..], |look| &look.spellings);
        let (x, share) = (100.0 * left as f64 / whole as f64, 100.0 * width(node) as f64 / whole as f64);
        let mut figures = format!("{}, {}%", sums[node as usize].text(measure), Decimal::<2>(share));
        let mut colour = look.map_or(UNCHANGED, |look| shaded(look.class.colour(), &look.name));
        if let Some(comparison) = &comparison {
            colour = comparison.judge(&picture, node, sums[node as usize], &mut figures);
        }
        let text = fit(spellings, ((0.98 * WIDTH * share / 100.0 - PADDING) / CHARACTER) as usize);
        let (x, share) = (Decimal::<5>(x), Decimal::<5>(share));
        writeln!(
            out,
            r#"<g data-name="{}"><title>{} ({figures})</title><rect x="{x}%" y="{}" width="{share}%" height="{}" fill="{}"/><text x="{x}%" dx="3" y="{}">{}</text></g>"#,
            drawn.insert_full(spellings).0,
            encode_text(&spellings[0]),
            depth * ROW,
            ROW - 1,
            css(colour),
            depth * ROW + 12,
            encode_text(&text),
        )?;
    }
    let spellings = serde_json::to_string(&Vec::from_iter(drawn))?;
    writeln!(out, r#"</svg><metadata id="spellings">{}</metadata>"#, encode_text(&spellings))?;
    writeln!(out, "<script><![CDATA[\n{FIT_SCRIPT}{SCRIPT}]]></script></svg>")
}

/// A number that is not negative, with this many digits after the point. `{:.5}` takes several times as long.
#[derive(Clone, Copy)]
struct Decimal<const DIGITS: usize>(f64);

impl<const DIGITS: usize> std::fmt::Display for Decimal<DIGITS> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let scale = 10u64.pow(DIGITS as u32);
        let scaled = (self.0 * scale as f64).round() as u64;
        write!(out, "{}.{:0DIGITS$}", scaled / scale, scaled % scale)
    }
}

/// The samples of one node, with those of all below it.
#[derive(Clone, Copy, Default)]
struct Sum {
    count: u64,
    weight: u64,
}

impl Sum {
    fn text(self, measure: Measure) -> String {
        let (figure, unit) = match measure {
            Measure::Cpu => (self.count, "samples"),
            Measure::Blocked | Measure::Wall | Measure::Duration => (self.weight.div_ceil(1000), "µs"),
            Measure::Bytes | Measure::Memory => (self.weight, "bytes"),
            Measure::Count => (self.weight, "events"),
        };
        format!("{} {unit}", HumanCount(figure))
    }
}

/// Adds `profile` to the picture, and returns the sum of each node.
fn sums(picture: &mut Picture, profile: &Profile) -> Vec<Sum> {
    let ends = picture.add(profile);
    let mut sums = vec![Sum::default(); picture.nodes.len()];
    let add = |sum: &mut Sum, count: u64, weight: u64| {
        *sum = Sum { count: sum.count.saturating_add(count), weight: sum.weight.saturating_add(weight) };
    };
    profile.sums().iter().for_each(|it| add(&mut sums[ends[&it.place] as usize], it.count, it.weight));
    for node in (1..sums.len()).rev() {
        let Sum { count, weight } = sums[node];
        add(&mut sums[picture.nodes[node].parent as usize], count, weight);
    }
    sums
}

/// The bars that are at least `least` wide, each before its callees, which are in alphabetical order.
fn lay_out(picture: &Picture, sums: &[Sum], least: u64) -> Vec<Bar> {
    let key = |&node: &u32| {
        let node = picture.nodes[node as usize];
        (node.parent, &picture.looks[node.look as usize].spellings[0])
    };
    let mut wide = Vec::from_iter((1..sums.len() as u32).filter(|&node| sums[node as usize].weight >= least));
    wide.sort_unstable_by_key(key);
    let (mut bars, mut pending) = (Vec::new(), vec![Bar { node: ROOT, depth: 0, left: 0 }]);
    while let Some(bar) = pending.pop() {
        let callees = wide[wide.partition_point(|node| key(node).0 < bar.node)..].iter();
        let (first, mut left) = (pending.len(), bar.left);
        for &node in callees.take_while(|node| key(node).0 == bar.node) {
            pending.push(Bar { node, depth: bar.depth + 1, left });
            left = left.saturating_add(sums[node as usize].weight);
        }
        pending[first..].reverse();
        bars.push(bar);
    }
    bars
}

/// Returns its elements, and how far down the bars start.
fn draw_legend(entries: &[(Colour, String)]) -> (String, usize) {
    let (mut elements, mut x, mut y) = (String::new(), 10.0, 34);
    for (colour, text) in entries {
        let width = 30.0 + CHARACTER * text.chars().count() as f64;
        if x > 10.0 && x + width > WIDTH {
            (x, y) = (10.0, y + ROW);
        }
        let (fill, text) = (css(*colour), encode_text(text));
        elements += &format!(r#"<rect x="{x:.0}" y="{y}" width="12" height="12" fill="{fill}"/>"#);
        elements += &format!("<text class=\"legend\" x=\"{:.0}\" y=\"{}\">{text}</text>\n", x + 16.0, y + 10);
        x += width;
    }
    (elements, y + 2 * ROW + 4)
}

/// A name gives a shade, so that neighbours of one colour can be told apart.
fn shaded(colour: Colour, name: &str) -> Colour {
    let shade = (crc32fast::hash(name.as_bytes()) % 20) as u8;
    colour.map(|part| part.saturating_add(shade))
}

fn css([red, green, blue]: Colour) -> String {
    format!("rgb({red},{green},{blue})")
}

/// What the bars of a differential graph are held against.
struct Comparison<'a> {
    old: &'a Profile,
    new: &'a Profile,
    old_sums: Vec<Sum>,
    /// See [`Picture::directions`].
    directions: Vec<i8>,
}

impl<'a> Comparison<'a> {
    fn new(picture: &mut Picture, new: &'a Profile, old: &'a Profile, difference: &Difference) -> Self {
        Self { old, new, old_sums: sums(picture, old), directions: picture.directions(difference) }
    }

    /// A bar has a colour if its function has certainly changed, and the bar itself clearly went the same way. Its rates are
    /// added to `figures`.
    fn judge(&self, picture: &Picture, node: u32, sum: Sum, figures: &mut String) -> Colour {
        let sides = [(self.old_sums[node as usize], self.old), (sum, self.new)];
        let [old, new] = sides.map(|(sum, profile)| sum.weight as f64 / profile.covered_seconds().max(1e-9));
        let variance = old * old / sides[0].0.count.max(1) as f64 + new * new / sum.count.max(1) as f64;
        let measure = self.new.heading.measure;
        *figures += &format!("; {} before, {} now", measure.rate_text(old), measure.rate_text(new));
        let direction = self.directions.get(picture.nodes[node as usize].look as usize).copied().unwrap_or(0);
        if f64::from(direction) * (new - old) <= 2.0 * variance.sqrt() {
            return UNCHANGED;
        }
        let strength = 0.4 + 0.6 * (new - old).abs() / new.max(old);
        let full = if new > old { MORE } else { LESS };
        std::array::from_fn(|part| (f64::from(full[part]) * strength + 235.0 * (1.0 - strength)) as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;

    #[test]
    fn a_narrow_frame_is_counted_in_its_caller() {
        let mut profile = Profile::default();
        for stack in ["f g", "a b d", "a b c", "a b d", "a e", "a"] {
            let stack = Vec::from_iter(stack.split(' ').map(|name| profile.frames.named(Kind::function("lua"), name)));
            profile.add_named(&stack, None);
        }
        let mut picture = Picture::new(View::default());
        let sums = sums(&mut picture, &profile);
        let text = |bar: &Bar| {
            let name = &picture.looks[picture.nodes[bar.node as usize].look as usize].name;
            format!("{name}{}:{}+{}", bar.depth, bar.left / 10_000_000, sums[bar.node as usize].count)
        };
        let drawn =
            |least: u64| Vec::from_iter(lay_out(&picture, &sums, least * 10_000_000)[1..].iter().map(text)).join(" ");
        assert_eq!(drawn(1), "a1:0+5 b2:0+3 c3:0+1 d3:1+2 e2:3+1 f1:5+1 g2:5+1");
        assert_eq!(drawn(2), "a1:0+5 b2:0+3 d3:0+2");
    }
}
