//! Hosts as clients name them, and a task's allow-list of them.

use std::fmt;
use std::net::IpAddr;

const MAX_NAME: usize = 253;

/// An address, or a DNS name in lower case with no final dot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return Some(Self::Address(ip.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        (name.len() <= MAX_NAME && name.split('.').all(is_label))
            .then(|| Self::Name(name.to_ascii_lowercase()))
    }
}

/// What a client asks to be connected to.
#[derive(Debug, Clone)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Address(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            Host::Address(ip) => write!(f, "{ip}:{}", self.port),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

/// One entry of an allow-list.
#[derive(Debug)]
pub struct Pattern {
    host: Host,
    /// Matches the names under `host`, and not `host` itself.
    wildcard: bool,
    port: Option<u16>,
}

impl Pattern {
    pub fn parse(text: &str) -> Option<Self> {
        let (wildcard, text) = text.strip_prefix("*.").map_or((false, text), |rest| (true, rest));
        let (host, port) = match Host::parse(text) {
            Some(host) => (host, None),
            None => {
                let (host, port) = text.rsplit_once(':')?;
                (Host::parse(host)?, Some(port.parse().ok()?))
            }
        };
        (!wildcard || matches!(host, Host::Name(_))).then_some(Self { host, wildcard, port })
    }

    pub fn matches(&self, target: &Target) -> bool {
        let host = match (&self.host, &target.host) {
            (Host::Name(parent), Host::Name(name)) if self.wildcard => {
                name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
            }
            (ours, theirs) => ours == theirs,
        };
        host && self.port.is_none_or(|port| port == target.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_labels_and_its_own_port() {
        let cases = [
            ("example.org", "EXAMPLE.org.", 443, true),
            ("example.org", "www.example.org", 443, false),
            ("example.org", "example.org.evil.test", 443, false),
            ("*.example.org", "a.b.example.org", 80, true),
            ("*.example.org", "example.org", 80, false),
            ("*.example.org", "badexample.org", 80, false),
            ("*.example.org:443", "a.example.org", 443, true),
            ("example.org:443", "example.org", 80, false),
            ("192.0.2.1", "[::ffff:192.0.2.1]", 80, true),
            ("2001:db8::1", "[2001:db8:0::1]", 80, true),
            ("[2001:db8::1]:443", "[2001:db8::1]", 80, false),
        ];
        for (pattern, host, port, expected) in cases {
            let target = Target { host: Host::parse(host).unwrap(), port };
            assert_eq!(
                Pattern::parse(pattern).unwrap().matches(&target),
                expected,
                "{pattern} {host}"
            );
        }
    }

    #[test]
    fn what_is_not_a_host_is_not_a_pattern() {
        for text in ["", "*", "*.", "a..b", "a.*.b", "https://a.b", "a.b/c", "a.b:x", "*.192.0.2.1"]
        {
            assert!(Pattern::parse(text).is_none(), "{text}");
        }
    }
}
