//! One sandbox's generation, and what may happen in it while it is paused, copied or moved.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sbx_io::planted;
use sbx_protocol::identity::Verdict;
use sbx_protocol::moves::{Move, Phase};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep};

use crate::authority::Pass;
use crate::error::ApiError;
use crate::seams::Cell;

#[derive(Clone)]
pub struct Life(Arc<Shared>);

struct Shared {
    cell: Arc<dyn Cell>,
    state: watch::Sender<State>,
    /// Held while the processes are being stopped or continued.
    turn: Mutex<()>,
}

struct State {
    generation: u64,
    phase: Phase,
    transfer: Option<Move>,
    paused_since: Option<Instant>,
    paused_before: Duration,
    /// Copies that are being made, each of which needs it still.
    holds: u32,
    is_frozen: bool,
    /// Changes that have been let in and are not done.
    entered: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// A tool that only reads.
    Read,
    /// A change that the server makes itself.
    Write,
    /// Anything that needs processes to run.
    Run,
    /// The same, except that it also fills a staged copy.
    Unpack,
}

/// While it lives, a freeze is not complete.
pub struct Entered(Option<Life>);

/// While it lives, nothing in the sandbox changes.
pub struct Hold(Life);

impl Life {
    pub fn new(cell: Arc<dyn Cell>) -> Self {
        let state = State {
            generation: 1,
            phase: Phase::Here,
            transfer: None,
            paused_since: None,
            paused_before: Duration::ZERO,
            holds: 0,
            is_frozen: false,
            entered: 0,
        };
        Self(Arc::new(Shared { cell, state: watch::Sender::new(state), turn: Mutex::default() }))
    }

    fn state(&self) -> watch::Ref<'_, State> {
        self.0.state.borrow()
    }

    fn change(&self, change: &mut dyn FnMut(&mut State)) {
        self.0.state.send_modify(change);
    }

    async fn until(&self, holds: &(dyn Fn(&State) -> bool + Sync)) {
        let _ = self.0.state.subscribe().wait_for(holds).await;
    }

    pub fn generation(&self) -> u64 {
        self.state().generation
    }

    pub fn is_paused(&self) -> bool {
        self.state().paused_since.is_some()
    }

    pub fn phase(&self) -> (Phase, Option<Move>) {
        let state = self.state();
        (state.phase, state.transfer.clone())
    }

    /// Then it is not idle, however long nothing happens.
    pub fn is_waiting(&self) -> bool {
        self.is_paused() || self.state().phase != Phase::Here
    }

    /// Completes when the execution that `pass` names is replaced. A stock token names none.
    pub fn lease(&self, pass: &Pass) -> BoxFuture<'static, ()> {
        match pass
            .generation()
            .filter(|_| !planted("lease-outlives-its-execution"))
            .map(|named| (named, self.clone()))
        {
            Some((named, life)) => {
                Box::pin(async move { life.until(&|state| state.generation != named).await })
            }
            None => Box::pin(std::future::pending()),
        }
    }

    /// Waits while a copy is being made.
    pub async fn enter(&self, work: Work) -> Result<Entered, ApiError> {
        if work != Work::Read {
            self.until(&|state| {
                state.holds == 0 && (!state.is_frozen || state.paused_since.is_some())
            })
            .await;
        }
        let phase = self.state().phase;
        match (phase, work) {
            (Phase::Here, Work::Run | Work::Unpack) if self.is_paused() => {
                return Err(ApiError::verdict(Verdict::Paused, "the sandbox is paused"));
            }
            (Phase::Here | Phase::Leaving, Work::Read) => return Ok(Entered(None)),
            (Phase::Here, _) | (Phase::Staged, Work::Unpack) => {}
            (Phase::Leaving, _) if planted("leaving-sandbox-writable") => {}
            _ => return Err(moving()),
        }
        self.change(&mut |state| state.entered += 1);
        Ok(Entered(Some(self.clone())))
    }

    pub async fn until_quiet(&self) {
        self.until(&|state| state.entered == 0).await;
    }

    pub async fn hold(&self) -> Result<Hold, ApiError> {
        self.change(&mut |state| state.holds += 1);
        let hold = Hold(self.clone());
        self.settle().await.map(|()| hold)
    }

    /// Makes the processes do as the state says, even if the caller stops waiting.
    async fn settle(&self) -> Result<(), ApiError> {
        let life = self.clone();
        let settled = sbx_io::run_apart(async move {
            let _turn = life.0.turn.lock().await;
            life.until(&|state| state.entered == 0 || state.is_frozen || !state.needs_stillness())
                .await;
            let (was_frozen, is_frozen) = {
                let state = life.state();
                (state.is_frozen, state.needs_stillness())
            };
            if was_frozen != is_frozen {
                life.change(&mut |state| state.is_frozen = true);
                let outcome = life.0.cell.freeze(is_frozen).await;
                life.change(&mut |state| state.is_frozen = is_frozen && outcome.is_ok());
                outcome?;
            }
            life.until(&|state| state.entered == 0 || state.holds == 0).await;
            Ok(())
        });
        settled
            .await
            .flatten()
            .map_err(|error| ApiError::internal(format!("cannot freeze the sandbox: {error}")))
    }

    pub async fn set_paused(&self, is_paused: bool) -> Result<(), ApiError> {
        if self.state().phase != Phase::Here {
            return Err(moving());
        }
        self.change(&mut |state| state.set_paused(is_paused));
        let settled = self.settle().await;
        if settled.is_err() {
            self.change(&mut |state| state.set_paused(false));
        }
        settled
    }

    pub fn set_phase(&self, phase: Phase, transfer: Option<&Move>) {
        self.change(&mut |state| (state.phase, state.transfer) = (phase, transfer.cloned()));
    }

    pub fn next_generation(&self) {
        self.change(&mut |state| state.generation = state.generation.saturating_add(1));
    }

    /// For a staged copy, which has no processes.
    pub fn take_over(&self, generation: u64, is_paused: bool, transfer: &Move) {
        self.set_phase(Phase::Staged, Some(transfer));
        self.change(&mut |state| {
            (state.generation, state.paused_since) = (generation, is_paused.then(Instant::now))
        });
    }

    /// Time that it spends paused does not count.
    pub async fn sleep_awake(&self, duration: Duration) {
        let paused = || {
            let state = self.state();
            state.paused_before + state.paused_since.map_or(Duration::ZERO, |since| since.elapsed())
        };
        let (began, before) = (Instant::now(), paused());
        loop {
            let left = (duration + paused().saturating_sub(before)).saturating_sub(began.elapsed());
            if left.is_zero() {
                return;
            }
            sleep(left).await;
            self.until(&|state| state.paused_since.is_none()).await;
        }
    }
}

impl State {
    fn needs_stillness(&self) -> bool {
        self.holds > 0 || self.paused_since.is_some()
    }

    fn set_paused(&mut self, is_paused: bool) {
        if is_paused {
            self.paused_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = self.paused_since.take() {
            self.paused_before += since.elapsed();
            self.generation = self.generation.saturating_add(1);
        }
    }
}

pub fn moving() -> ApiError {
    ApiError::verdict(Verdict::Moving, "the sandbox is being moved")
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.iter().for_each(|life| life.change(&mut |state| state.entered -= 1));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let life = self.0.clone();
        life.change(&mut |state| state.holds -= 1);
        // There is none while the server exits.
        if tokio::runtime::Handle::try_current().is_ok() {
            sbx_io::spawn(async move { drop(life.settle().await) });
        }
    }
}
