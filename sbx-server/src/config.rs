//! The server's settings, read from the job's environment.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use sbx_protocol::env::Env;
use sbx_protocol::job_settings::var;
use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::network::Policy;
use sbx_protocol::signing::KeySet;
use sbx_protocol::token::Token;

pub struct Config {
    pub address: SocketAddr,
    pub token: Token,
    pub keys: KeySet,
    pub host_mode: bool,
    pub network: Option<Policy>,
    pub idle_timeout: Option<Duration>,
    pub capacity: u32,
    pub max_connections: usize,
    pub min_landlock_abi: u32,
    /// What dedicated commands inherit: the job's environment without its token.
    pub job_env: Env,
}

impl Config {
    pub fn from_env(mut env: Env) -> Result<Self, Invalid> {
        let token = env.remove(var::TOKEN).filter(|token| !token.is_empty());
        let token = token.ok_or_else(|| Invalid::field(var::TOKEN, "must be set"))?;
        let host_mode = env.get(var::HOST_MODE).is_some_and(|mode| mode == "1");
        let network = match env.get(var::NETWORK).map_or("", |policy| policy.trim()) {
            "" => None,
            "none" => Some(Policy::None),
            json => serde_json::from_str(json).map_err(|e| Invalid::field(var::NETWORK, e))?,
        };
        if host_mode && network.is_some() {
            return Err(Invalid::field(var::NETWORK, "on a host, each sandbox has its own policy"));
        }
        let ip = match env.get(var::BIND) {
            Some(text) => text.parse().map_err(|_| {
                Invalid::field(var::BIND, format!("expected an IP address, got {text:?}"))
            })?,
            None => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
        };
        let idle_secs = number(&env, var::IDLE_TIMEOUT, 0..=limits::DURATION_SECS)?;
        Ok(Self {
            address: SocketAddr::new(ip, number(&env, var::PORT, 0..=u16::MAX)?.unwrap_or(8000)),
            token: Token::new(token),
            keys: env
                .remove(var::VERIFY_KEYS)
                .unwrap_or_default()
                .parse()
                .map_err(|error| Invalid::field(var::VERIFY_KEYS, error))?,
            host_mode,
            network,
            idle_timeout: idle_secs.filter(|secs| *secs > 0).map(Duration::from_secs),
            capacity: number(&env, var::CAPACITY, 1..=limits::CAPACITY)?
                .unwrap_or(limits::DEFAULT_CAPACITY),
            max_connections: number(&env, var::MAX_CONNECTIONS, 1..=1_000_000)?
                .unwrap_or(limits::DEFAULT_CONNECTIONS),
            min_landlock_abi: number(&env, var::MIN_LANDLOCK_ABI, 0..=1000)?.unwrap_or(6),
            job_env: env,
        })
    }
}

fn number<T>(env: &Env, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Invalid>
where
    T: FromStr + PartialOrd + Display,
{
    let Some(text) = env.get(name) else { return Ok(None) };
    text.trim().parse().ok().filter(|n| range.contains(n)).map(Some).ok_or_else(|| {
        let (low, high) = (range.start(), range.end());
        Invalid::field(name, format!("expected a whole number from {low} to {high}, got {text:?}"))
    })
}
