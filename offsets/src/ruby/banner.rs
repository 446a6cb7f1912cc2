//! Reads a Ruby's version from the banner in its executable or library.

use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// A minor version of Ruby: `Minor(3, 4)` is 3.4. All its patch releases share one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Minor(pub u32, pub u32);

impl fmt::Display for Minor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

impl FromStr for Minor {
    type Err = &'static str;

    /// Ignores anything after the second number.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut numbers = text.split('.').map(|part| part.parse().ok());
        let mut next = || numbers.next().flatten().ok_or("expected a version of Ruby, such as \"3.4\"");
        Ok(Self(next()?, next()?))
    }
}

impl TryFrom<String> for Minor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Minor> for String {
    fn from(minor: Minor) -> Self {
        minor.to_string()
    }
}

/// The limit on the length of the version in a banner.
const MAX_VERSION_BYTES: usize = 32;

/// What `ruby -v` prints, which every build has, stripped or not:
/// `ruby 3.1.2p20 (2022-04-12 revision 4491bb740a) [x86_64-linux]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Banner {
    pub minor: Minor,
    /// Such as `3.1.2`, or `3.5.0preview1`.
    pub version: String,
}

impl Banner {
    /// The text to search for. Many other strings start with it too.
    pub const PREFIX: &str = "ruby ";

    /// Reads the text at the start of `bytes`. `None` unless it is the prefix, a version, and the start of a date.
    pub fn parse(bytes: &[u8]) -> Option<Banner> {
        let rest = bytes.strip_prefix(Self::PREFIX.as_bytes())?;
        let is_in_version = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'.';
        let length = rest.iter().take(MAX_VERSION_BYTES).take_while(is_in_version).count();
        let version = str::from_utf8(&rest[..length]).ok()?;
        let (year, after_year) = rest[length..].strip_prefix(b" (")?.split_at_checked(4)?;
        if !year.iter().all(u8::is_ascii_digit) || !after_year.starts_with(b"-") {
            return None;
        }
        // A patch level such as `p20` is dropped, and a suffix such as `preview1` is kept.
        let version = match version.split_once('p') {
            Some((release, patch_level)) if patch_level.parse::<u32>().is_ok() => release,
            _ => version,
        };
        Some(Banner { minor: version.parse().ok()?, version: version.into() })
    }

    /// The first banner in the bytes of a whole file.
    pub fn find(bytes: &[u8]) -> Option<Banner> {
        (0..bytes.len()).find_map(|at| Self::parse(&bytes[at..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_are_told_from_messages() {
        let version = |text: &str| Banner::find(text.as_bytes()).map(|it| format!("{} {}", it.minor, it.version));
        assert_eq!(version("\0ruby 2.6.6p146 (2020-03-31 revision 67876) [x86_64-linux]").unwrap(), "2.6 2.6.6");
        assert_eq!(version("ruby - x\0ruby 4.0.6 (2026-07-14 revision 1) +PRISM").unwrap(), "4.0 4.0.6");
        assert_eq!(version("ruby 3.5.0preview1 (2025-04-18 master d06ec25be4)").unwrap(), "3.5 3.5.0preview1");
        assert_eq!(
            ["like ruby 3.2.2, GraalVM", "ruby 3.4 (or later)", "ruby 3 (2020-", "ruby 3.4.0 (20"].map(version),
            [const { None }; 4]
        );
    }
}
