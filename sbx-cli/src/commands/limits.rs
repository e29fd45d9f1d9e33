//! `stats` and `network`.

use sbx_client::{Policy, Stats};
use serde_json::json;

use super::Context;
use crate::error::Error;
use crate::report::Format;
use crate::values::SandboxName;

pub async fn stats(context: &Context, name: &SandboxName) -> Result<(), Error> {
    let Stats { processes, memory_bytes, disk_bytes, quota, last_exceeded } =
        context.sandbox(name).await?.stats().await?;
    if context.format != Format::Human {
        let record = vec![
            ("id", json!(name.id.to_string())),
            ("processes", json!(processes)),
            ("memory_bytes", json!(memory_bytes)),
            ("disk_bytes", json!(disk_bytes)),
            ("quota", json!(quota)),
            ("last_exceeded", json!(last_exceeded)),
        ];
        return Ok(context.format.result(record, "")?);
    }
    let share = |used: Option<u64>, most: Option<u32>| {
        json!(used.map(|used| most.map_or(used.to_string(), |most| format!("{used} / {most}"))))
    };
    let mib = |bytes: u64| bytes.div_ceil(1024 * 1024);
    let row = [
        share(Some(processes), quota.map(|quota| quota.max_procs)),
        share(Some(mib(memory_bytes)), quota.map(|quota| quota.max_mem_mb)),
        share(disk_bytes.map(mib), quota.map(|quota| quota.max_disk_mb)),
        json!(last_exceeded),
    ];
    Ok(context.format.table(["processes", "memory_mib", "disk_mib", "last_exceeded"], vec![row])?)
}

pub async fn narrow(context: &Context, name: &SandboxName, policy: Policy) -> Result<(), Error> {
    let record = vec![("id", json!(name.id.to_string())), ("network", json!(policy))];
    context.sandbox(name).await?.narrow_network(policy).await?;
    Ok(context.format.result(record, format_args!("Narrowed the network of {}", name.id))?)
}
