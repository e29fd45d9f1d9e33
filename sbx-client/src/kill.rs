//! Ending sandboxes.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use http::Method;
use sbx_io::lock;
use sbx_protocol::capability::Access;
use sbx_protocol::health::feature;
use sbx_protocol::pool::{DeleteRequest, MemberToken, MembersDeleted};

use crate::locate::unless_ended;
use crate::retry::Repeat;

use crate::{Error, Sandbox};

impl Sandbox {
    /// Ends the sandbox and all its processes. One that has ended already is no error.
    pub async fn kill(&self) -> Result<(), Error> {
        if self.id().member.is_none() {
            return self.server.client.cancel_job(&self.id().job).await;
        }
        match self
            .call(Access::Manage, Method::DELETE, "")
            .repeated(Repeat::Harmless)
            .send()
            .await
            .map_err(|error| self.explain(error))
        {
            Ok(()) | Err(Error::SandboxGone(_)) => {}
            Err(error) => return Err(error),
        }
        note_gone(self);
        Ok(())
    }

    /// Ends many, with one request a host. One that fails does not spare the others.
    pub async fn kill_all(sandboxes: &[Self]) -> Result<(), Error> {
        let (mut by_host, mut singly) = (BTreeMap::<_, Vec<&Self>>::new(), Vec::new());
        for sandbox in sandboxes {
            match sandbox.id().member {
                Some(_) if sandbox.server.has(feature::BATCH_DELETE) => by_host
                    .entry(sandbox.router.entry().server.job.clone())
                    .or_default()
                    .push(sandbox),
                _ => singly.push(sandbox.kill()),
            }
        }
        let batches: Vec<_> = by_host.into_values().map(kill_on_one_host).collect();
        let (batches, singly) = tokio::join!(join_all(batches), join_all(singly));
        batches.into_iter().chain(singly).collect()
    }
}

async fn kill_on_one_host(sandboxes: Vec<&Sandbox>) -> Result<(), Error> {
    let token = |Sandbox { router, .. }: &&Sandbox| {
        Some(MemberToken {
            id: router.id.member.clone()?,
            token: router.entry().proof.show(Access::Manage, router.holder),
        })
    };
    let request = DeleteRequest { sandboxes: sandboxes.iter().filter_map(token).collect() };
    let call =
        sandboxes[0].router.entry().server.call(Method::POST, "/v1/host/delete").json(&request);
    let report: Option<MembersDeleted> =
        unless_ended(call.repeated(Repeat::Harmless).parse().await)?;
    // It may be in a new generation, or elsewhere.
    let may_live = |sandbox: &&Sandbox| match &report {
        Some(report) => sandbox.id().member.iter().any(|member| report.refused.contains(member)),
        None => sandbox.execution().is_some(),
    };
    let (again, gone): (Vec<_>, Vec<_>) = sandboxes.into_iter().partition(may_live);
    gone.into_iter().for_each(note_gone);
    join_all(again.into_iter().map(Sandbox::kill).collect::<Vec<_>>()).await.into_iter().collect()
}

fn note_gone(sandbox: &Sandbox) {
    let mut usage = lock(&sandbox.server.usage);
    if usage.made.remove(sandbox.id()).is_some() {
        usage.free = usage.free.saturating_add(1);
    }
}
