//! The probes. Each shows that something works where it should, and then that it is refused.

mod cleanup;
mod control;
mod denials;
mod executions;
mod policy;
mod quotas;

use futures_util::future::LocalBoxFuture;

use crate::actions::{Action, OK};
use crate::stage::Stage;
use crate::wire::Sandbox;

pub enum Finding {
    Holds(String),
    /// A channel that is known to stay open.
    Open(String),
}

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("{0}")]
    Breach(String),
    #[error("{0}")]
    CannotRun(String),
}

impl Trouble {
    pub fn cannot_run(cause: impl ToString) -> Self {
        Self::CannotRun(cause.to_string())
    }
}

impl From<std::io::Error> for Trouble {
    fn from(error: std::io::Error) -> Self {
        Self::cannot_run(error)
    }
}

type Outcome = Result<Finding, Trouble>;
type Body = Box<dyn for<'a> Fn(&'a Stage) -> LocalBoxFuture<'a, Outcome>>;

pub struct Probe {
    pub name: &'static str,
    pub guarantee: &'static str,
    /// If it cannot run, the run fails.
    pub must_run: bool,
    body: Body,
}

impl Probe {
    fn new(
        name: &'static str,
        guarantee: &'static str,
        body: impl AsyncFn(&Stage) -> Outcome + Clone + 'static,
    ) -> Self {
        let body: Body = Box::new(move |stage| {
            let body = body.clone();
            Box::pin(async move { body(stage).await })
        });
        Self { name, guarantee, must_run: true, body }
    }

    /// It needs something that a kernel, a job or another's server may rightly lack.
    fn where_possible(self) -> Self {
        Self { must_run: false, ..self }
    }

    pub async fn run(&self, stage: &Stage) -> Outcome {
        (self.body)(stage).await
    }
}

pub fn select(names: &[String]) -> Result<Vec<Probe>, Trouble> {
    let groups = [
        denials::all(),
        control::all(),
        executions::all(),
        cleanup::all(),
        policy::all(),
        quotas::all(),
    ];
    let mut probes: Vec<_> = groups.into_iter().flatten().collect();
    if let Some(name) = names.iter().find(|name| !probes.iter().any(|probe| probe.name == *name)) {
        return Err(Trouble::CannotRun(format!("--only: there is no probe {name}")));
    }
    probes.retain(|probe| names.is_empty() || names.iter().any(|name| name == probe.name));
    Ok(probes)
}

fn holds(detail: impl ToString) -> Outcome {
    Ok(Finding::Holds(detail.to_string()))
}

/// A breach, unless `found` is what was `promised`.
fn expect<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    what: &str,
    found: T,
    promised: U,
) -> Result<(), Trouble> {
    (found == promised)
        .then_some(())
        .ok_or_else(|| Trouble::Breach(format!("{what}: {found:?}, not {promised:?}")))
}

/// The probe cannot run, unless what it is to be compared with works.
fn control<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    what: &str,
    found: T,
    needed: U,
) -> Result<(), Trouble> {
    expect(what, found, needed).map_err(Trouble::cannot_run)
}

/// A sandbox that cannot run a command any more is a breach.
async fn expect_usable(what: &str, sandbox: &Sandbox) -> Result<(), Trouble> {
    let outcome =
        sandbox.act(&Action::UseTmpdir).await.unwrap_or_else(|trouble| trouble.to_string());
    expect(what, outcome, OK)
}

async fn expect_neighbour_unharmed(stage: &Stage) -> Result<(), Trouble> {
    let its_process = stage.neighbour.act(&Action::Signal(stage.confined.victim.pid)).await;
    expect(
        "the neighbour's process",
        its_process.unwrap_or_else(|trouble| trouble.to_string()),
        OK,
    )?;
    expect_usable("the neighbour's command", &stage.neighbour).await
}
