//! The colours of a picture. The user's own code has strong warm ones, one for each package, and all else is pale.

use crate::model::{Frame, Interned, Kind, Package, Tier};
use std::sync::Arc;

pub(in crate::formats) type Colour = [u8; 3];

/// In the order in which packages get them. All further packages share the last.
const OWN: [Colour; 5] = [[255, 140, 40], [250, 105, 105], [255, 200, 20], [245, 125, 200], [225, 150, 90]];
/// How many packages one entry names.
const NAMED_PACKAGES: usize = 3;

/// What frames of one colour have in common. The legend lists them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::formats) enum Class {
    /// With an index into [`OWN`].
    Own(usize),
    Library,
    Platform,
    /// A function whose package is not known.
    Function,
    Collection,
    Call,
    Marker,
    Fragment,
    Native,
    Kernel,
    Group,
}

/// Hands out the classes.
#[derive(Default)]
pub(super) struct Classes {
    own: Interned<Arc<str>>,
}

impl Classes {
    pub fn of(&mut self, frame: &Frame, package: Option<&Package>) -> Class {
        match (frame.kind, package) {
            (Kind::Function(_), Some(Package { tier: Tier::Own, name })) => {
                Class::Own(self.own.insert_full(name.clone()).0.min(OWN.len() - 1))
            }
            (Kind::Function(_), Some(Package { tier: Tier::Library, .. })) => Class::Library,
            (Kind::Function(_), Some(Package { tier: Tier::Platform, .. })) => Class::Platform,
            (Kind::Function(_), None) => Class::Function,
            (Kind::Collection, _) => Class::Collection,
            (Kind::Marker, _) if frame.callee().is_some() => Class::Call,
            (Kind::Marker | Kind::NativeMarker, _) => Class::Marker,
            (Kind::Fragment, _) => Class::Fragment,
            (Kind::Native, _) => Class::Native,
            (Kind::Kernel, _) => Class::Kernel,
            (Kind::Group, _) => Class::Group,
        }
    }
}

impl Class {
    pub fn colour(self) -> Colour {
        match self {
            Self::Own(index) => OWN[index],
            Self::Library => [150, 190, 235],
            Self::Platform | Self::Function => [165, 205, 165],
            Self::Collection => [190, 145, 225],
            Self::Call => [95, 200, 205],
            Self::Marker => [195, 195, 195],
            Self::Fragment => [185, 215, 210],
            Self::Native => [220, 215, 180],
            Self::Kernel => [205, 185, 170],
            Self::Group => [170, 175, 210],
        }
    }

    /// Its entry in the legend. `packages` are those of its frames, the largest first.
    pub fn entry(self, packages: &[&str]) -> String {
        let more = if packages.len() > NAMED_PACKAGES { ", …" } else { "" };
        let named = packages[..packages.len().min(NAMED_PACKAGES)].join(", ") + more;
        match self {
            Self::Own(_) | Self::Platform => return named,
            Self::Library => return format!("libraries: {named}"),
            Self::Function => "functions",
            Self::Collection => "GC",
            Self::Call => "waiting on",
            Self::Marker => "states",
            Self::Fragment => "JIT",
            Self::Native => "native",
            Self::Kernel => "kernel",
            Self::Group => "groups",
        }
        .into()
    }
}
