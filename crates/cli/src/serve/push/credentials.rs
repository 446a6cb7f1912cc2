//! What a push proves its sender with. It comes from a file or from the environment, and is never shown.

use crate::console::io_cause;
use crate::launch::PUSH_AUTH_VARIABLE;
use base64::prelude::{BASE64_STANDARD, Engine};
use beamsight_process::user_rights::as_user;
use std::io::Read;
use std::path::{Path, PathBuf};
use ureq::http::HeaderValue;

const MAX_BYTES: u64 = 16 << 10;

pub(super) struct Credentials {
    /// It is read again for each push, since tokens are replaced.
    file: Option<PathBuf>,
    /// The value of `Authorization`.
    header: Option<HeaderValue>,
}

impl Credentials {
    pub fn new(file: Option<PathBuf>) -> Result<Self, String> {
        let header = match (&file, std::env::var_os(PUSH_AUTH_VARIABLE).filter(|text| !text.is_empty())) {
            // The path is not repeated, since it may be the token itself, given by mistake.
            (Some(path), _) => Some(read(path).map_err(|why| format!("cannot use the file of --push-auth: {why}"))?),
            (None, Some(text)) => {
                Some(header(&text.to_string_lossy()).map_err(|why| format!("cannot use {PUSH_AUTH_VARIABLE}: {why}"))?)
            }
            (None, None) => None,
        };
        Ok(Self { file, header })
    }

    /// A file that is being replaced may be unreadable for a moment, so the last value then stands.
    pub fn header(&mut self) -> Option<HeaderValue> {
        self.header = self.file.as_deref().and_then(|path| read(path).ok()).or(self.header.take());
        self.header.clone()
    }
}

fn read(path: &Path) -> Result<HeaderValue, String> {
    let mut text = String::new();
    as_user(|| std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)).map_err(|it| io_cause(&it))?;
    if text.len() as u64 > MAX_BYTES {
        return Err("it is over 16 KiB".into());
    }
    Ok(header(&text)?)
}

/// `text` is `USER:PASSWORD`, a token, or a scheme and its credentials, such as `ApiKey 12ab`. It may be written as the
/// whole header, or as a shell's variable.
fn header(text: &str) -> Result<HeaderValue, &'static str> {
    let text = unquoted(variable_value(text.trim_start_matches('\u{feff}').trim()));
    let text =
        text.get(..14).filter(|it| it.eq_ignore_ascii_case("authorization:")).map_or(text, |_| text[14..].trim());
    let has_scheme = text.split_once(' ').is_some_and(|(scheme, _)| !scheme.contains(':'));
    let value = match text {
        "" => return Err("it is empty"),
        _ if text.contains('\n') => return Err("it must be one line: USER:PASSWORD, or a token"),
        _ if has_scheme => text.into(),
        _ if text.contains(':') => format!("Basic {}", BASE64_STANDARD.encode(text)),
        _ => format!("Bearer {text}"),
    };
    let mut value = HeaderValue::try_from(value).map_err(|_| "it has a character that a header cannot hold")?;
    value.set_sensitive(true);
    Ok(value)
}

/// The value of `NAME=VALUE` or `export NAME=VALUE`, or else all of `text`. A token has `=` only at its end.
fn variable_value(text: &str) -> &str {
    let is_name = |name: &str| name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    let assignment = text.strip_prefix("export ").unwrap_or(text).split_once('=');
    assignment
        .filter(|(name, value)| is_name(name) && !value.trim_matches('=').is_empty())
        .map_or(text, |(_, value)| value)
}

fn unquoted(text: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_way_to_write_them_gives_its_header() {
        for (text, expected) in [
            ("ann:pass word\n", "Basic YW5uOnBhc3Mgd29yZA=="),
            ("\u{feff}glc_12ab==\r\n\r\n", "Bearer glc_12ab=="),
            ("export PUSH_TOKEN=\"12ab=\"\n", "Bearer 12ab="),
            ("'12ab'", "Bearer 12ab"),
            ("ABCD==", "Bearer ABCD=="),
            ("Bearer a:b", "Bearer a:b"),
            ("Authorization: ApiKey 12ab", "ApiKey 12ab"),
        ] {
            assert_eq!(super::header(text).unwrap(), expected);
        }
        assert!([" \n", "ann\nsecret", "a\u{1}b"].iter().all(|text| super::header(text).is_err()));
    }
}
