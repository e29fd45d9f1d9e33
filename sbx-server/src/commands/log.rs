//! One command's output: the latest of it, and all that its caller is still owed.
//!
//! stdout and stderr share one offset, so a single number says where a reader is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use sbx_io::planted;
use sbx_protocol::capability::Access;
use sbx_protocol::event::Exit;
use sbx_protocol::exec::ExecRequest;
use sbx_protocol::limits;
use tokio::sync::watch;

/// For a caller that acknowledges nothing: how far the command may be ahead of the connection.
const PLAIN_WINDOW: u32 = 128 * 1024;

#[derive(Clone)]
pub struct Log(Arc<watch::Sender<State>>);

#[derive(Default)]
pub struct State {
    bytes: VecDeque<u8>,
    /// The offset of the first of `bytes`.
    start: u64,
    /// The offsets at which the other stream takes over.
    switches: VecDeque<u64>,
    begins_on_stderr: bool,
    /// How much stays although nobody is owed it.
    kept: usize,
    window: u64,
    /// Output from here on is owed, and the command waits for it. `None` without a caller.
    owed_from: Option<u64>,
    /// What a capability must be for, to reach the command.
    pub access: Option<Access>,
    pub callers: u32,
    pub is_resumable: bool,
    /// How long there may be no caller before the command is abandoned.
    pub patience: Duration,
    /// Its caller was given up on, with effects that coming back cannot undo.
    pub is_forfeited: bool,
    pub exit: Option<Exit>,
    pub has_sent_exit: bool,
}

impl Log {
    pub fn new(request: &ExecRequest) -> Self {
        let resume = request.resume;
        Self(Arc::new(watch::Sender::new(State {
            access: Some(request.access()),
            kept: request.log_bytes.unwrap_or(limits::DEFAULT_LOG_BYTES) as usize,
            window: resume.map_or(PLAIN_WINDOW, |resume| resume.window).into(),
            patience: Duration::from_secs(resume.map_or(0, |resume| resume.within_secs).into()),
            ..State::default()
        })))
    }

    pub fn state(&self) -> watch::Ref<'_, State> {
        self.0.borrow()
    }

    pub fn change<T: Default>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut outcome = T::default();
        self.0.send_modify(|state| outcome = change(state));
        outcome
    }

    pub async fn until(&self, holds: &(dyn Fn(&State) -> bool + Sync)) {
        let _ = self.0.subscribe().wait_for(holds).await;
    }

    pub async fn ended(&self) {
        self.until(&|state| state.exit.is_some()).await;
    }
}

impl State {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    fn owed(&self) -> u64 {
        self.owed_from.map_or(0, |from| self.end() - from)
    }

    pub fn has_room(&self) -> bool {
        self.owed() < self.window
    }

    /// Whether all that its caller may still lack fits in what is kept for a replay.
    pub fn is_delivered(&self) -> bool {
        self.has_sent_exit && self.owed() <= limits::REPLAY_BYTES as u64
    }

    pub fn append(&mut self, is_stderr: bool, read: &[u8]) {
        if is_stderr != (self.begins_on_stderr ^ (self.switches.len() % 2 == 1)) {
            self.switches.push_back(self.end());
        }
        self.keep_only(self.kept.saturating_sub(read.len()));
        // Doubling from an odd size would overshoot a full log by up to as much again.
        let len = self.bytes.len();
        self.bytes.reserve_exact((len + read.len()).next_power_of_two() - len);
        self.bytes.extend(read);
    }

    /// Drops all but the latest `bytes`, unless it is owed.
    fn keep_only(&mut self, bytes: usize) {
        let owed = if planted("unacknowledged-output-dropped") { 0 } else { self.owed() };
        let dropped =
            self.len().saturating_sub(bytes.max(usize::try_from(owed).unwrap_or(usize::MAX)));
        self.bytes.drain(..dropped);
        self.start += dropped as u64;
        while self.switches.pop_front_if(|at| *at <= self.start).is_some() {
            self.begins_on_stderr ^= true;
        }
    }

    /// For a command that has ended.
    pub fn shrink_to(&mut self, bytes: usize) {
        self.owed_from = None;
        self.keep_only(bytes);
        self.bytes.shrink_to_fit();
        self.switches.shrink_to_fit();
    }

    /// Up to `most` bytes of one stream, and whether that is stderr. `offset` must be kept.
    pub fn read(&self, offset: u64, most: usize) -> (bool, &[u8]) {
        let index = |offset: u64| usize::try_from(offset - self.start).unwrap_or(usize::MAX);
        let passed = self.switches.partition_point(|at| *at <= offset);
        let (from, until) =
            (index(offset), self.switches.get(passed).map_or(self.len(), |at| index(*at)));
        let (front, back) = self.bytes.as_slices();
        let run = match from.checked_sub(front.len()) {
            Some(from) => &back[from..],
            None => &front[from..],
        };
        (self.begins_on_stderr ^ (passed % 2 == 1), &run[..run.len().min(until - from).min(most)])
    }

    /// From now on the command waits for a caller who has everything before `offset`.
    pub fn attach(&mut self, offset: u64) {
        self.callers += 1;
        self.owed_from.get_or_insert(offset);
        self.acknowledge(offset);
    }

    pub fn acknowledge(&mut self, offset: u64) {
        let offset = offset.min(self.end());
        self.owed_from = self.owed_from.map(|from| from.max(offset));
    }

    pub fn stop_waiting(&mut self) {
        self.owed_from = None;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_is_owed_or_latest_reads_back_on_its_stream(
            writes in prop::collection::vec((any::<bool>(), 1..40u8, 0..60u64), 1..60),
            kept in 0..100usize,
            most in 1..50usize,
        ) {
            let (mut state, mut written, mut acked) = (State { kept, ..State::default() }, Vec::new(), 0);
            state.attach(0);
            for (is_stderr, len, step) in writes {
                let bytes: Vec<u8> = (0..len).collect();
                state.append(is_stderr, &bytes);
                written.extend(bytes.iter().map(|byte| (is_stderr, *byte)));
                prop_assert!(state.start() <= acked && state.len() >= kept.min(written.len()));
                prop_assert!(state.len() as u64 <= (state.end() - acked).max(kept as u64));
                acked = (acked + step).min(state.end());
                state.acknowledge(acked);

                let mut read = Vec::new();
                while read.len() < state.len() {
                    let (is_stderr, run) = state.read(state.start() + read.len() as u64, most);
                    prop_assert!((1..=most).contains(&run.len()));
                    read.extend(run.iter().map(|byte| (is_stderr, *byte)));
                }
                prop_assert!(written.ends_with(&read) && state.end() == written.len() as u64);
            }
        }
    }
}
