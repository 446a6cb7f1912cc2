//! The colour of each kind of frame, which the flame graph and the Firefox Profiler share.

use crate::model::Kind;

#[derive(Clone, Copy)]
pub(super) enum Hue {
    Green,
    Red,
    Teal,
    Yellow,
    Orange,
    Purple,
    Grey,
    Blue,
}

/// The languages whose functions are not green.
const LANGUAGES: [(&str, Hue); 1] = [("ruby", Hue::Red)];

pub(super) const LEGEND: &str =
    "green: Erlang · red: Ruby · teal: JIT fragment · yellow: native · orange: kernel · purple: GC";

pub(super) fn hue(kind: Kind) -> Hue {
    match kind {
        Kind::Function(language) => {
            LANGUAGES.iter().find(|(name, _)| *name == language.name()).map_or(Hue::Green, |&(_, hue)| hue)
        }
        Kind::Fragment => Hue::Teal,
        Kind::Native => Hue::Yellow,
        Kind::Kernel => Hue::Orange,
        Kind::Collection => Hue::Purple,
        Kind::Marker | Kind::NativeMarker => Hue::Grey,
        Kind::Group => Hue::Blue,
    }
}
