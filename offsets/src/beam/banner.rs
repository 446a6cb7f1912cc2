//! Reads an Erlang VM's release from the banner in its executable.

/// How much of a string is searched for the parts of a banner.
const MAX_BANNER_BYTES: usize = 512;

/// The format string of the shell's greeting, which every build has, stripped or not:
/// `Erlang/OTP 27%s [erts-15.2.7] [source] [64-bit] ... [jit:ns%s]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Banner {
    /// The major release of OTP.
    pub release: u32,
    /// The version of the runtime system, such as `15.2.7`.
    pub erts: String,
    /// Whether the VM was built with the JIT.
    pub jit: bool,
}

impl Banner {
    /// The text to search for. Many of the VM's messages start with it too.
    pub const PREFIX: &str = "Erlang/OTP ";

    /// Reads the C string at the start of `bytes`. `None` if it is not a banner.
    pub fn parse(bytes: &[u8]) -> Option<Banner> {
        let line = bytes.get(..MAX_BANNER_BYTES).unwrap_or(bytes).split(|&byte| byte == 0).next()?;
        let rest = str::from_utf8(line).ok()?.strip_prefix(Self::PREFIX)?;
        let (release, rest) = rest.split_once("%s [")?;
        let erts = rest.split_once("erts-")?.1.split_once(']')?.0;
        if !erts.bytes().all(|byte| byte.is_ascii_graphic()) {
            return None;
        }
        Some(Banner { release: release.parse().ok()?, erts: erts.to_owned(), jit: rest.contains("[jit") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_are_told_from_messages() {
        let banner = |release, erts: &str, jit| Some(Banner { release, erts: erts.into(), jit });
        let parse = |text: &str| Banner::parse(text.as_bytes());
        assert_eq!(parse("Erlang/OTP 27%s [erts-15.2.7] [source] [jit:ns%s]\n\0x"), banner(27, "15.2.7", true));
        assert_eq!(parse("Erlang/OTP 30%s [RELEASE CANDIDATE 1] [erts-18.0] [jit%s]"), banner(30, "18.0", true));
        assert_eq!(parse("Erlang/OTP 23%s [erts-11.1.8] [source]\n\0 [jit]"), banner(23, "11.1.8", false));
        assert_eq!(parse("Erlang/OTP 25 compiler\0%s [erts-1]"), None);
    }
}
