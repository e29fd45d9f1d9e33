//! A sandbox's network policy: resolving its names, and telling narrower from wider.

use std::net::IpAddr;
use std::sync::Arc;

use sbx_protocol::json::Invalid;
use sbx_protocol::limits;
use sbx_protocol::network::{Entry, Policy, Rule, Rules};

use crate::seams::Machine;

pub struct Network {
    pub policy: Policy,
    pub rules: Rules,
    names: Vec<(String, Vec<IpAddr>)>,
}

impl Network {
    pub async fn new(policy: Policy, machine: &dyn Machine) -> Result<Self, Invalid> {
        Self::resolve(policy, Vec::new(), Some(machine)).await
    }

    pub async fn of(
        policy: Option<&Policy>,
        machine: &dyn Machine,
    ) -> Result<Option<Arc<Self>>, Invalid> {
        let Some(policy) = policy else { return Ok(None) };
        Ok(Some(Arc::new(Self::new(policy.clone(), machine).await?)))
    }

    /// Names keep their addresses. Without a `machine`, no new one is looked up.
    pub async fn narrowed(
        &self,
        policy: Policy,
        machine: Option<&dyn Machine>,
    ) -> Result<Self, Invalid> {
        let new = Self::resolve(policy, self.names.clone(), machine).await?;
        match new.rules.0.iter().all(|rule| self.rules.cover(rule)) {
            true => Ok(new),
            false => Err(Invalid::field("network", "a policy can be narrowed, but not widened")),
        }
    }

    async fn resolve(
        policy: Policy,
        mut names: Vec<(String, Vec<IpAddr>)>,
        machine: Option<&dyn Machine>,
    ) -> Result<Self, Invalid> {
        let mut rules = Vec::new();
        for entry in policy.entries()? {
            let (name, port) = match entry {
                Entry::Rule(rule) => {
                    rules.push(rule);
                    continue;
                }
                Entry::Name(name, port) => (name, port),
            };
            let failed = |cause: &dyn std::fmt::Display| {
                Invalid::field("network", format!("{name}: {cause}"))
            };
            if !names.iter().any(|(known, _)| *known == name) {
                let machine = machine.ok_or_else(|| failed(&"not in the policy so far"))?;
                names.push((name.clone(), machine.pin_name(&name).await.map_err(|e| failed(&e))?));
            }
            let addresses =
                names.iter().filter(|(known, _)| *known == name).flat_map(|(_, all)| all);
            rules.extend(addresses.map(|address| Rule::single(*address, port)));
        }
        if rules.len() > limits::NETWORK_RULES {
            return Err(Invalid::field(
                "network",
                format!("over {} addresses", limits::NETWORK_RULES),
            ));
        }
        Ok(Self { policy, rules: Rules(rules), names })
    }
}
