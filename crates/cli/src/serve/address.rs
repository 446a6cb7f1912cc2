//! Where `serve` listens, and which `Host` headers it answers there.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

const DEFAULT_PORT: u16 = 7071;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Address {
    /// A name, or an IP address without brackets.
    host: String,
    port: u16,
}

impl Address {
    /// Parses `--listen`. A port alone is on loopback, a host alone has the default port, and a URL may be given too.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let text = text.strip_prefix("http://").unwrap_or(&text).trim_end_matches('/');
        let is_number = text.chars().all(|character| character.is_ascii_digit());
        let (host, port) = if is_number { ("", Some(text)) } else { split_port(text) };
        let port = match port.map_or(Ok(DEFAULT_PORT), str::parse) {
            Ok(port) if !host.contains('/') => port,
            _ => return Err("expected an address and a port, such as 127.0.0.1:7071 or [::]:7071".into()),
        };
        let host = match host {
            "" => "127.0.0.1",
            "*" => "::",
            other => other,
        };
        Ok(Self { host: host.into(), port })
    }

    /// Binds the address. `[::]` takes IPv4 connections too, and falls back to `0.0.0.0` on a kernel without IPv6.
    pub fn listen(&self) -> io::Result<TcpListener> {
        if self.host.parse() == Ok(Ipv6Addr::UNSPECIFIED) {
            let either = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
            return TcpListener::bind(&either.map(|ip| SocketAddr::new(ip, self.port))[..]);
        }
        TcpListener::bind((&*self.host, self.port))
    }

    /// Whether a `Host` header names this machine, for a server that listens here on loopback.
    ///
    /// This defeats DNS rebinding, in which a web page has its own name resolve to 127.0.0.1 and then reads what is
    /// served there. The browser still sends the page's name as the `Host`.
    pub fn is_local_host(&self, header: &str) -> bool {
        let header = header.trim().to_lowercase();
        let host = split_port(&header).0;
        let host = host.strip_suffix('.').unwrap_or(host);
        host == "localhost" || host == self.host || host.parse().is_ok_and(is_loopback)
    }
}

/// Has host names looked up only in `/etc/hosts` and by DNS. For any other source in `nsswitch.conf`, a static glibc would
/// load a module of the system's own glibc, which may crash it. This must be called before any lookup.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub(super) fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
    }
    // SAFETY: it only reads the two strings, and no other thread is looking up a name.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

impl std::fmt::Display for Address {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

/// Unlike [`IpAddr::is_loopback`], this also accepts an IPv4 address that is mapped into IPv6: `::ffff:127.0.0.1`.
pub(super) fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

/// The host without its brackets, and the port if there is one.
fn split_port(text: &str) -> (&str, Option<&str>) {
    let has_no_port = text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !has_no_port => (host, Some(port)),
        _ => (text, None),
    };
    (host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host), port)
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn only_an_address_that_is_spelled_out_leaves_loopback() {
        for (expected, texts) in [
            ("127.0.0.1:80", &["80", ":80", "http://127.0.0.1:80/"][..]),
            ("localhost:80", &[" LocalHost:80"]),
            ("[::]:80", &["[::]:80", "*:80", ":::80"]),
            ("[::1]:7071", &["::1", "[::1]"]),
            ("0.0.0.0:7071", &["0.0.0.0"]),
        ] {
            texts.iter().for_each(|text| assert_eq!(Address::parse(text).unwrap().to_string(), expected));
        }
        for text in ["", "host:http", ":65536", "65536", "https://host:80", "host/metrics"] {
            assert!(Address::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_this_machines_names_are_local() {
        let address = Address::parse("profiler:80").unwrap();
        for host in
            ["localhost", "LOCALHOST.:9", "127.0.0.2:80", "[::1]:80", "[::1]", "[::ffff:127.0.0.1]", "profiler:80"]
        {
            assert!(address.is_local_host(host), "{host}");
        }
        for host in ["", "shop.example", "localhost.example:80", "127.0.0.1.example", "0.0.0.0:80", "192.0.2.1"] {
            assert!(!address.is_local_host(host), "{host}");
        }
    }
}
