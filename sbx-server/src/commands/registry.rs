//! Which commands a sandbox knows, and for how long.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use http::StatusCode;
use sbx_io::{Clock, lock, planted};
use sbx_protocol::capability::Access;
use sbx_protocol::exec::ProcessInfo;
use sbx_protocol::ids::ProcessId;
use sbx_protocol::limits;
use tokio::time::Instant;

use super::{Command, Log};
use crate::error::ApiError;
use crate::keys::Keys;

/// What is remembered of a command under its idempotency key.
#[derive(Clone, Copy)]
pub struct Begun {
    pub id: ProcessId,
    pub pid: u32,
}

pub struct Commands {
    pub(super) clock: Arc<dyn Clock>,
    table: Mutex<Table>,
    pub keys: Keys<Begun>,
}

#[derive(Default)]
struct Table {
    last_id: u64,
    running: usize,
    known: BTreeMap<u64, Arc<Command>>,
    /// Those of `known` that have ended with nobody waiting, oldest first.
    finished: VecDeque<Arc<Command>>,
    /// The last output of those that are no longer known, oldest first.
    replays: VecDeque<(Instant, ProcessId, Log)>,
}

impl Commands {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, table: Mutex::default(), keys: Keys::new() }
    }

    pub fn get(&self, id: ProcessId) -> Option<Arc<Command>> {
        lock(&self.table).known.get(&id.0).cloned()
    }

    pub fn log(&self, id: ProcessId) -> Result<Log, ApiError> {
        let table = lock(&self.table);
        let replay = || table.replays.iter().find(|replay| replay.1 == id).map(|replay| &replay.2);
        match table.known.get(&id.0).map(|command| &command.log).or_else(replay) {
            Some(log) => Ok(log.clone()),
            None if (1..=table.last_id).contains(&id.0) => Err(ApiError::new(
                StatusCode::GONE,
                format!("{id} has ended, and its output is no longer kept"),
            )),
            None => {
                Err(ApiError::new(StatusCode::BAD_REQUEST, format!("there is no command {id}")))
            }
        }
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        let table = lock(&self.table);
        table
            .known
            .values()
            .filter(|command| command.is_listed())
            .map(|command| command.info())
            .collect()
    }

    /// Until [`Self::note_end`], it counts as running.
    pub(super) fn admit(&self) -> Result<ProcessId, ApiError> {
        let mut table = lock(&self.table);
        if table.running >= limits::RUNNING_COMMANDS {
            let message = format!("{} commands are running already", limits::RUNNING_COMMANDS);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        table.running += 1;
        table.last_id += 1;
        Ok(ProcessId(table.last_id))
    }

    pub(super) fn add(&self, command: Arc<Command>) {
        lock(&self.table).known.insert(command.id.0, command);
    }

    pub(super) fn note_end(&self) {
        lock(&self.table).running -= 1;
    }

    /// Once it has ended and no caller is owed anything.
    pub(super) fn settle(&self, command: &Arc<Command>, may_be_asked_again: bool) {
        let table = &mut *lock(&self.table);
        if command.is_listed() {
            table.finished.push_back(command.clone());
            let excess = table.finished.len() > limits::FINISHED_COMMANDS;
            table.finished.pop_front_if(|_| excess).map(|oldest| table.known.remove(&oldest.id.0));
            let mut room = limits::FINISHED_LOG_BYTES;
            for command in table.finished.iter().rev() {
                if command.log.state().len() > room {
                    command.log.change(|state| state.shrink_to(room));
                }
                room -= command.log.state().len();
            }
            return;
        }
        table.known.remove(&command.id.0);
        if may_be_asked_again {
            command.log.change(|state| state.shrink_to(limits::REPLAY_BYTES));
            table.replays.push_back((Instant::now(), command.id, command.log.clone()));
            let excess = table.replays.len() > limits::REPLAYS;
            table.replays.pop_front_if(|_| excess);
        }
    }

    /// For one that is no longer to be listed, and may have been settled already.
    pub(super) fn settle_again(&self, command: &Arc<Command>) {
        let settled = {
            let finished = &mut lock(&self.table).finished;
            finished
                .iter()
                .position(|other| other.id == command.id)
                .and_then(|index| finished.remove(index))
        };
        settled.inspect(|command| self.settle(command, true));
    }

    /// For a tool of the server's own, which is never known here.
    pub fn spare_id(&self) -> ProcessId {
        let mut table = lock(&self.table);
        table.last_id += 1;
        ProcessId(table.last_id)
    }

    pub fn is_unpacking(&self) -> bool {
        lock(&self.table).known.values().any(|command| {
            command.is_running() && command.log.state().access == Some(Access::WriteFiles)
        })
    }

    /// The last id, and the keys, for a copy that is to take over.
    pub fn export(&self) -> (u64, String) {
        let mut records = Vec::new();
        self.keys.export(&mut |key, request, Begun { id, pid }| {
            records.extend([&key[..], request, &id.0.to_be_bytes(), &pid.to_be_bytes()].concat());
        });
        (lock(&self.table).last_id, hex::encode(records))
    }

    pub fn import(&self, last_id: u64, keys: &str) -> Option<()> {
        lock(&self.table).last_id = last_id.min(u64::MAX / 2);
        for record in hex::decode(keys).ok()?.chunks(44).filter(|_| !planted("move-forgets-keys")) {
            let (key, rest) = record.split_first_chunk()?;
            let (request, rest) = rest.split_first_chunk()?;
            let (id, pid) = rest.split_first_chunk()?;
            self.keys.import(
                *key,
                *request,
                Begun {
                    id: ProcessId(u64::from_be_bytes(*id)),
                    pid: u32::from_be_bytes(pid.try_into().ok()?),
                },
            );
        }
        Some(())
    }

    pub fn forget_expired(&self) {
        self.keys.forget_expired();
        let replays = &mut lock(&self.table).replays;
        while replays
            .pop_front_if(|(settled, ..)| settled.elapsed() >= limits::KEY_WINDOW)
            .is_some()
        {}
    }
}
