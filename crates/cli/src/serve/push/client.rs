//! Sends one request to the store, and says what its answer means.

use super::credentials::Credentials;
use super::store::{Protocol, Store};
use crate::console::io_cause;
use beamsight_process::user_rights::as_user;
use beamsight_profile::formats::otlp;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};
use ureq::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use ureq::http::{HeaderValue, StatusCode};
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

/// For a whole request, from looking up the host to the end of the answer.
const TIMEOUT: Duration = Duration::from_secs(10);
/// This much of an answer is read, and this much of that is shown.
const MAX_ANSWER_BYTES: u64 = 4096;
const SHOWN_CHARACTERS: usize = 200;
const MAX_CERTIFICATES_BYTES: u64 = 4 << 20;

pub(super) enum Answer {
    Taken,
    /// The store is away or busy. It may have said when to come back.
    Later {
        why: String,
        retry_after: Option<Duration>,
    },
    /// The store has failed, which this very request may be the cause of.
    Failed {
        why: String,
        retry_after: Option<Duration>,
    },
    TooLarge,
    Unauthorized(String),
    Refused(String),
}

pub(super) struct Client {
    pub store: Store,
    agent: Agent,
    credentials: Credentials,
    tenant: Option<HeaderValue>,
}

impl Client {
    pub fn new(
        store: Store,
        credentials: Credentials,
        tenant: Option<&str>,
        ca: Option<&Path>,
    ) -> Result<Self, String> {
        let roots = match ca {
            Some(path) => certificates(path).map_err(|why| format!("cannot use {}: {why}", path.display()))?,
            None if store.has_tls() => {
                let found = as_user(|| Ok::<_, std::io::Error>(rustls_native_certs::load_native_certs().certs));
                found.iter().flatten().map(|der| Certificate::from_der(der).to_owned()).collect()
            }
            None => Vec::new(),
        };
        if store.has_tls() && roots.is_empty() {
            return Err(
                "this system has no CA certificates: install `ca-certificates`, or give a file with --push-ca".into()
            );
        }
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds with a C compiler")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(RootCerts::new_with_certs(&roots));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(Proxy::try_from_env().filter(|_| !store.is_on_loopback()))
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            // Profiles go only where the user has said.
            .max_redirects(0)
            .user_agent(concat!("beamsight/", env!("CARGO_PKG_VERSION")));
        let tenant = tenant.map(HeaderValue::try_from).transpose().map_err(|_| "--push-tenant cannot be a header")?;
        Ok(Self { store, agent: config.build().into(), credentials, tenant })
    }

    pub fn has_credentials(&mut self) -> bool {
        self.credentials.header().is_some()
    }

    pub fn send(&mut self, body: &[u8]) -> Answer {
        let mut request = self.agent.post(&self.store.url);
        request = match self.store.protocol {
            Protocol::Pyroscope => {
                request.header(CONTENT_TYPE, "application/proto").header("Connect-Protocol-Version", "1")
            }
            Protocol::Otlp => request.header(CONTENT_TYPE, "application/x-protobuf").header(CONTENT_ENCODING, "gzip"),
        };
        let authorization = self.credentials.header();
        for (name, value) in [(AUTHORIZATION.as_str(), &authorization), ("X-Scope-OrgID", &self.tenant)] {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        let mut response = match request.send(body) {
            Ok(response) => response,
            Err(error) => return Answer::Later { why: error.to_string(), retry_after: None },
        };
        let mut answer = Vec::new();
        let _ = response.body_mut().as_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|it| retry_after(it.to_str().ok()?, SystemTime::now()));
        let status = response.status();
        let why = |said: &str| explain(status, said, authorization.as_ref());
        let said = &String::from_utf8_lossy(&answer);
        let is_page = response.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
        match status.as_u16() {
            200..300 if is_page => {
                Answer::Refused("it answers with a web page, so it is no store, or wants a login".into())
            }
            200..300 => match otlp::rejection(&answer).filter(|_| self.store.protocol == Protocol::Otlp) {
                Some(reason) => Answer::Refused(why(&reason)),
                None => Answer::Taken,
            },
            300..=399 => Answer::Refused(format!("{status}, and redirects are not followed")),
            401 | 403 => Answer::Unauthorized(why("")),
            413 => Answer::TooLarge,
            408 | 429 | 502..=504 => Answer::Later { why: why(said), retry_after },
            500.. => Answer::Failed { why: why(said), retry_after },
            _ => Answer::Refused(why(said)),
        }
    }
}

/// The status, and the start of what the store `said`, unless that repeats the credentials.
fn explain(status: StatusCode, said: &str, authorization: Option<&HeaderValue>) -> String {
    let secret = authorization.and_then(|value| value.to_str().ok()?.rsplit(' ').next());
    let said = Some(said.trim()).filter(|said| !said.is_empty() && secret.is_none_or(|secret| !said.contains(secret)));
    said.map_or(status.to_string(), |said| {
        format!("{status}: {}", String::from_iter(said.chars().take(SHOWN_CHARACTERS)))
    })
}

/// The header has seconds, or a date.
fn retry_after(header: &str, now: SystemTime) -> Option<Duration> {
    let until_date = || Some(httpdate::parse_http_date(header.trim()).ok()?.duration_since(now).unwrap_or_default());
    header.trim().parse().ok().map(Duration::from_secs).or_else(until_date)
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>, String> {
    let mut pem = Vec::new();
    let read = || std::fs::File::open(path)?.take(MAX_CERTIFICATES_BYTES).read_to_end(&mut pem);
    as_user(read).map_err(|error| io_cause(&error))?;
    let items = ureq::tls::parse_pem(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem));
    let found = Vec::from_iter(
        items.flatten().filter_map(|it| if let PemItem::Certificate(it) = it { Some(it) } else { None }),
    );
    if found.is_empty() { Err("it has no certificate in PEM".into()) } else { Ok(found) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Thu, 31 Dec 2026 08:00:00 GMT").unwrap();
        let headers = ["7", "Thu, 31 Dec 2026 08:01:30 GMT", "Thu, 31 Dec 2026 07:00:00 GMT", "soon"];
        assert_eq!(headers.map(|it| retry_after(it, now).map(|it| it.as_secs())), [Some(7), Some(90), Some(0), None]);
    }

    #[test]
    fn an_answer_that_repeats_the_credentials_is_not_shown() {
        let token = HeaderValue::from_static("Bearer 12ab");
        let shown = ["no labels", "got Bearer 12ab"].map(|said| explain(StatusCode::BAD_REQUEST, said, Some(&token)));
        assert_eq!(shown, ["400 Bad Request: no labels", "400 Bad Request"]);
    }
}
