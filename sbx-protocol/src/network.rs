//! Network policies as callers write them, and the rules that they resolve to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::json::Invalid;
use crate::limits;

/// Kept as it was written, because clients compare a server's echo with what they sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    None,
    /// Addresses, ranges and host names, each with an optional TCP port.
    Allow(Vec<String>),
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        let text = |entry: &Value| entry.as_str().map(String::from);
        let policy = match Value::deserialize(json)? {
            Value::String(word) if word == "none" => Some(Self::None),
            Value::Object(fields) if fields.len() == 1 => {
                let entries = fields.get("allow").and_then(Value::as_array);
                entries.and_then(|entries| entries.iter().map(text).collect()).map(Self::Allow)
            }
            _ => None,
        };
        policy.ok_or_else(|| serde::de::Error::custom(r#"expected "none" or {"allow": [strings]}"#))
    }
}

/// `none`, or entries between commas.
impl FromStr for Policy {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let entries = || text.split(',').map(|entry| entry.trim().into()).collect();
        let policy = if text.trim() == "none" { Self::None } else { Self::Allow(entries()) };
        policy.entries().map(|_| policy)
    }
}

/// The body of the `narrow` extension.
#[derive(Debug, Serialize, Deserialize)]
pub struct Narrowing {
    pub network: Policy,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    Rule(Rule),
    /// In lower case.
    Name(String, Option<u16>),
}

impl Policy {
    pub fn entries(&self) -> Result<Vec<Entry>, Invalid> {
        let Self::Allow(entries) = self else { return Ok(Vec::new()) };
        if entries.len() > limits::NETWORK_RULES {
            return Err(Invalid::field(
                "network",
                format!("over {} entries", limits::NETWORK_RULES),
            ));
        }
        let invalid = |text| {
            let problem = format!(
                "{text:?} is not an address, a range or a host name, with an optional port"
            );
            Invalid::field("network", problem)
        };
        entries.iter().map(|text| entry(text).ok_or_else(|| invalid(text))).collect()
    }
}

fn entry(text: &str) -> Option<Entry> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']')? {
            (host, "") => (host, None),
            (host, port) => (host, Some(port.strip_prefix(':')?)),
        },
        None => match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        },
    };
    let port = match port {
        Some(port) => Some(port.parse().ok().filter(|port| *port > 0)?),
        None => None,
    };
    let (address, prefix) = host.split_once('/').map_or((host, None), |(a, p)| (a, Some(p)));
    let Ok(address) = address.parse::<IpAddr>() else {
        let name = host.strip_suffix('.').unwrap_or(host);
        return is_host_name(name).then(|| Entry::Name(name.to_ascii_lowercase(), port));
    };
    let width: u8 = if address.is_ipv4() { 32 } else { 128 };
    let free_bits = prefix.map_or(Some(0), |prefix| width.checked_sub(prefix.parse().ok()?))?;
    let address = if free_bits <= 32 { address.to_canonical() } else { address };
    Some(Entry::Rule(Rule { address, free_bits, port }))
}

fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
    };
    // Resolvers read `10.1` and `0x7f000001` as addresses.
    let last = name.rsplit('.').next().unwrap_or(name);
    name.len() <= 253
        && name.split('.').all(is_label)
        && !last.starts_with(|c: char| c.is_ascii_digit())
}

/// A range of addresses, and one TCP port or all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    address: IpAddr,
    free_bits: u8,
    port: Option<u16>,
}

impl Rule {
    pub fn single(address: IpAddr, port: Option<u16>) -> Self {
        Self { address: address.to_canonical(), free_bits: 0, port }
    }

    fn covers(&self, other: &Self) -> bool {
        let difference = match (self.address, other.address) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => (ours.to_bits() ^ theirs.to_bits()).into(),
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => ours.to_bits() ^ theirs.to_bits(),
            _ => return false,
        };
        other.free_bits <= self.free_bits
            && difference.checked_shr(self.free_bits.into()).unwrap_or(0) == 0
            && self.port.is_none_or(|port| other.port == Some(port))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Rules(pub Vec<Rule>);

impl Rules {
    pub fn cover(&self, rule: &Rule) -> bool {
        self.0.iter().any(|ours| ours.covers(rule))
    }

    pub fn allow(&self, peer: SocketAddr) -> bool {
        // The kernel takes "any address" to mean loopback.
        let address = match peer.ip().to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            address => address,
        };
        self.cover(&Rule::single(address, Some(peer.port())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(text: &str) -> Rule {
        let Some(Entry::Rule(rule)) = entry(text) else { panic!("{text}") };
        rule
    }

    #[test]
    fn a_rule_allows_its_range_and_port_only() {
        for (text, allowed, refused) in [
            ("10.0.0.0/8", "10.255.0.1:1", "11.0.0.0:1"),
            ("10.9.9.9/8:443", "[::ffff:10.0.0.1]:443", "10.0.0.1:444"),
            ("203.0.113.10:443", "203.0.113.10:443", "203.0.113.11:443"),
            ("::ffff:1.2.3.4", "1.2.3.4:5", "[::1.2.3.4]:5"),
            ("[2001:db8::1]:8000", "[2001:db8::1]:8000", "[2001:db8::1]:80"),
            ("[2001:db8::/32]:1", "[2001:db8:ffff::]:1", "[2001:db9::]:1"),
            ("::/0", "[2001:db8::1]:1", "[::ffff:1.2.3.4]:1"),
            ("0.0.0.0/0", "255.1.1.1:1", "[::1]:1"),
            ("0.0.0.0/8", "0.0.0.1:1", "0.0.0.0:1"),
        ] {
            let allows = |peer: &str| Rules(vec![rule(text)]).allow(peer.parse().unwrap());
            assert_eq!((allows(allowed), allows(refused)), (true, false), "{text}");
        }
    }

    #[test]
    fn a_rule_covers_only_what_is_narrower() {
        let wide = rule("10.0.0.0/8:443");
        assert!(wide.covers(&wide) && wide.covers(&rule("10.1.0.0/16:443")));
        assert!(!wide.covers(&rule("10.0.0.0/7:443")) && !wide.covers(&rule("10.0.0.1")));
    }

    #[test]
    fn what_is_not_an_entry_is_refused() {
        assert_eq!(entry("PyPI.org.:443"), Some(Entry::Name("pypi.org".into(), Some(443))));
        let texts = "|*.a.org|https://a.org|a.org/8|a:0|a:65536|a:|10.1|1.2.3.4/33|[::1|[::1]80|-x|a b|a\n1.1.1.1 b";
        texts.split('|').for_each(|text| assert_eq!(entry(text), None, "{text:?}"));
    }

    #[test]
    fn a_policy_is_echoed_as_it_came() {
        for json in [r#""none""#, r#"{"allow":[]}"#, r#"{"allow":["B.org","a.org","B.org"]}"#] {
            let policy: Policy = serde_json::from_str(json).unwrap();
            assert_eq!(serde_json::to_string(&policy).unwrap(), json);
        }
        for json in
            [r#""all""#, r#"{"none":null}"#, r#"{"allow":[1]}"#, r#"{"allow":[],"deny":[]}"#]
        {
            assert!(serde_json::from_str::<Policy>(json).is_err(), "{json}");
        }
    }
}
