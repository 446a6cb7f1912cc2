//! The value of `--push`: which kind of store, and where.

use crate::serve::address::is_loopback;
use std::fmt;
use ureq::http::Uri;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Protocol {
    Pyroscope,
    Otlp,
}

impl Protocol {
    /// As Pyroscope's `pkg/api/api.go` and the OpenTelemetry Collector's receiver have them.
    fn path(self) -> &'static str {
        match self {
            Self::Pyroscope => "/push.v1.PusherService/Push",
            Self::Otlp => "/v1development/profiles",
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Store {
    pub protocol: Protocol,
    /// With the protocol's own path.
    pub url: Uri,
}

impl Store {
    /// An error never repeats the text, which may have a password in it.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const FORM: &str = "give pyroscope=URL or otlp=URL, such as pyroscope=https://profiles.example:4040";
        let (kind, base) = text.split_once('=').ok_or(FORM)?;
        let protocol = match &*kind.trim().to_lowercase() {
            "pyroscope" => Protocol::Pyroscope,
            "otlp" => Protocol::Otlp,
            _ => return Err(FORM),
        };
        let base = base.trim().trim_end_matches('/');
        if base.contains(['@', '?', '#']) {
            return Err(
                "the URL must have no user, password or query, since any user can read a command line: use --push-auth",
            );
        }
        let whole = [base.strip_suffix(protocol.path()).unwrap_or(base), protocol.path()].concat();
        let is_http = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|it| !it.is_empty())
        };
        let url =
            whole.parse().ok().filter(is_http).ok_or("the URL must start with http:// or https://, and name a host")?;
        // The client would take the scheme's own port for one that is out of range.
        if url.port_u16().is_none() && url.authority().map(|it| it.as_str()) != url.host() {
            return Err("the URL's port must be a number up to 65535");
        }
        Ok(Self { protocol, url })
    }

    pub fn has_tls(&self) -> bool {
        self.url.scheme_str() == Some("https")
    }

    pub fn is_on_loopback(&self) -> bool {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    }
}

impl fmt::Display for Store {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.url.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_is_added_once_and_a_secret_is_refused() {
        let url = |text| Store::parse(text).map(|store| store.to_string());
        assert_eq!(url("Pyroscope=http://store:4040/").unwrap(), "http://store:4040/push.v1.PusherService/Push");
        assert!(url("otlp=http://[::1]").is_ok());
        for text in ["otlp=https://store/otlp", "otlp=https://store/otlp/v1development/profiles"] {
            assert_eq!(url(text).unwrap(), "https://store/otlp/v1development/profiles");
        }
        for (text, cause) in [
            ("http://store", "give pyroscope=URL"),
            ("parca=http://store", "give pyroscope=URL"),
            ("otlp=store:4318", "must start with http"),
            ("otlp=grpc://store:4317", "must start with http"),
            ("otlp=http://store:99999", "port must be"),
            ("otlp=http://[::1]:", "port must be"),
            ("otlp=https://ann:secret@store", "--push-auth"),
            ("otlp=https://store/?token=secret", "--push-auth"),
        ] {
            assert!(url(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
