//! What happened in a simulation, as the fakes and the clients' callers saw it.

use std::collections::BTreeMap;
use std::fmt;

use sbx_client::{Error, Identity, JobId, LogEvent, SandboxId};
use sbx_protocol::capability::Claims;

use crate::marks::Mark;

pub type OpId = usize;

#[derive(Debug, Clone, Default)]
pub struct Trace {
    pub entries: Vec<Entry>,
    /// Of every byte that the hub and the jobs sent or received, in order.
    pub wire_digest: u64,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub at_ms: u64,
    /// The client or job where it happened, or `hub`.
    pub lane: String,
    pub event: Event,
}

#[derive(Debug, Clone)]
pub enum Event {
    Began(OpId, Intent),
    Ended(OpId, Outcome),
    Sent(Sent),
    Answered {
        request: usize,
        status: Option<u16>,
        retry_after_ms: Option<u64>,
    },
    /// A fault has struck: its kind, and where.
    Fault(&'static str, String),
    /// What the wrong job answered.
    Misdelivered {
        status: u16,
    },
    Impostor(JobId),
    /// Also after a restart. `capacity` is `None` for a dedicated sandbox.
    JobUp {
        job: JobId,
        token: String,
        capacity: Option<u32>,
    },
    Retired(JobId),
    JobDown(JobId),
    /// `order` is the operation that asked for it, if it is pooled.
    CellMade {
        sandbox: SandboxId,
        order: Option<OpId>,
    },
    CellGone(SandboxId),
    Ran {
        sandbox: SandboxId,
        op: OpId,
    },
    /// The command of this operation has read from its stdin.
    Fed {
        op: OpId,
        bytes: Vec<u8>,
    },
    /// The file API has written to this cell.
    Wrote(SandboxId),
    Served(Box<Served>),
    /// A piece of a stream that was opened under this execution.
    Streamed(Identity),
    /// Its server has said that this is the execution now.
    Installed(Identity),
    /// This cell, a staged copy, has taken over.
    Activated(SandboxId),
    /// The job has said that it has no key before this epoch.
    OldestKey(JobId, u32),
    /// No fault strikes from here on.
    Calm,
    Mark(Mark),
}

/// A request with a capability that has succeeded.
#[derive(Debug, Clone)]
pub struct Served {
    pub claims: Claims,
    pub by: JobId,
    /// The length of the trace when it left the hub.
    pub delivered: usize,
    /// The server's clock then, and at the answer.
    pub server_ms: [u64; 2],
}

#[derive(Debug, Clone)]
pub struct Sent {
    pub request: usize,
    /// `None` for the Jobs API.
    pub job: Option<JobId>,
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub key: Option<String>,
}

#[derive(Debug, Clone)]
pub enum Intent {
    Create {
        lifetime_ms: Option<u64>,
    },
    Run {
        sandbox: SandboxId,
        stdin: Vec<u8>,
        /// stdout and stderr.
        output: [Vec<u8>; 2],
    },
    Spawn(SandboxId),
    /// Follows a command that writes this, and nothing on stderr.
    Follow(Vec<u8>),
    /// Reads the file that only this sandbox's owner writes, and only with the sandbox's id.
    Files(SandboxId),
    /// Both then read what was written before, or meanwhile.
    Move(SandboxId),
    Fork(SandboxId),
    Kill(Vec<SandboxId>),
    Connect(SandboxId),
    Close,
    /// After the calm: one look at the pool, after which it must be within `max_hosts`.
    Audit,
    /// After the calm: a create, a command and a kill, which must succeed.
    Finale,
    Other(&'static str),
}

#[derive(Debug, Clone)]
pub enum Outcome {
    Done,
    Made(Vec<SandboxId>),
    Exited {
        output: [Vec<u8>; 2],
        success: bool,
    },
    Followed(Vec<LogEvent>),
    Read(String),
    /// A file whose write had been acknowledged.
    Missing(String),
    Failed(Failure, String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Gone,
    Unknown,
    OutputLost,
    Full,
    /// The network or the Jobs service did not do its part.
    Service,
    Other,
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        let failure = match error {
            Error::SandboxGone(_) => Failure::Gone,
            Error::OutcomeUnknown(_) => Failure::Unknown,
            Error::OutputLost(_) => Failure::OutputLost,
            Error::PoolFull { .. } => Failure::Full,
            Error::PoolClosed(_)
            | Error::PoolGone(_)
            | Error::FileNotFound(_)
            | Error::Paused
            | Error::Moving(_)
            | Error::StaleRoute
            | Error::ToolFailed(_)
            | Error::NotTrusted { .. } => Failure::Other,
            // The sandbox was deleted under the request.
            Error::Http { status, .. } if status.as_u16() == 500 => Failure::Other,
            _ => Failure::Service,
        };
        Self::Failed(failure, error.to_string())
    }
}

/// One operation, from its two entries.
pub struct Op<'a> {
    pub id: OpId,
    pub client: &'a str,
    pub intent: &'a Intent,
    /// Indexes into the trace.
    pub began: usize,
    /// `None` if its client crashed.
    pub ended: Option<(usize, &'a Outcome)>,
}

impl Trace {
    pub fn events(&self) -> impl Iterator<Item = (usize, &Event)> {
        self.entries.iter().map(|entry| &entry.event).enumerate()
    }

    pub fn ops(&self) -> BTreeMap<OpId, Op<'_>> {
        let mut ops = BTreeMap::new();
        for (index, entry) in self.entries.iter().enumerate() {
            match &entry.event {
                Event::Began(id, intent) => drop(ops.insert(
                    *id,
                    Op { id: *id, client: &entry.lane, intent, began: index, ended: None },
                )),
                Event::Ended(id, outcome) => ops
                    .get_mut(id)
                    .into_iter()
                    .for_each(|op: &mut Op<'_>| op.ended = Some((index, outcome))),
                _ => {}
            }
        }
        ops
    }

    pub fn ms(&self, index: usize) -> u64 {
        self.entries[index].at_ms
    }

    /// The job in which `sandbox` is usable just before the entry at `index`. A dedicated one
    /// outlives a restart.
    pub fn place_of(&self, sandbox: &SandboxId, index: usize) -> Option<&JobId> {
        let (mut place, mut cells, mut is_new) = (None, Vec::new(), true);
        for entry in &self.entries[..index] {
            match &entry.event {
                Event::CellMade { sandbox: cell, .. } if is_cell_of(cell, sandbox) => {
                    cells.push(&cell.job);
                    place = if std::mem::take(&mut is_new) || cell.member.is_none() {
                        Some(&cell.job)
                    } else {
                        place
                    };
                }
                Event::Activated(cell) if is_cell_of(cell, sandbox) => place = Some(&cell.job),
                Event::CellGone(cell) if is_cell_of(cell, sandbox) => {
                    cells.retain(|job| **job != cell.job)
                }
                Event::JobDown(ended) | Event::JobUp { job: ended, .. } => {
                    cells.retain(|job| *job != ended)
                }
                _ => continue,
            }
            place = place.filter(|job| cells.contains(job));
        }
        place
    }

    pub fn is_alive(&self, sandbox: &SandboxId, index: usize) -> bool {
        self.place_of(sandbox, index).is_some()
    }

    /// Whether anyone had begun to move it by then.
    pub fn was_to_move(&self, sandbox: &SandboxId, index: usize) -> bool {
        let is_its_move = |entry: &Entry| matches!(&entry.event, Event::Began(_, Intent::Move(moved)) if is_cell_of(sandbox, moved));
        self.entries[..index].iter().any(is_its_move)
    }
}

/// A cell has the job that it is in, and a sandbox's id the job that it was made in.
pub fn is_cell_of(cell: &SandboxId, sandbox: &SandboxId) -> bool {
    cell.member == sandbox.member && (cell.member.is_some() || cell.job == sandbox.job)
}

fn joined(sandboxes: &[SandboxId]) -> String {
    sandboxes.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Began(op, Intent::Create { .. }) => write!(f, "op {op}: create"),
            Self::Began(op, Intent::Run { sandbox, .. }) => write!(f, "op {op}: run in {sandbox}"),
            Self::Began(op, Intent::Spawn(sandbox)) => write!(f, "op {op}: spawn in {sandbox}"),
            Self::Began(op, Intent::Move(sandbox)) => write!(f, "op {op}: move {sandbox}"),
            Self::Began(op, Intent::Fork(sandbox)) => write!(f, "op {op}: fork {sandbox}"),
            Self::Began(op, Intent::Follow(_)) => write!(f, "op {op}: follow"),
            Self::Began(op, Intent::Files(sandbox)) => {
                write!(f, "op {op}: write and read in {sandbox}")
            }
            Self::Began(op, Intent::Kill(sandboxes)) => {
                write!(f, "op {op}: kill {}", joined(sandboxes))
            }
            Self::Began(op, Intent::Connect(sandbox)) => write!(f, "op {op}: connect to {sandbox}"),
            Self::Began(op, Intent::Other(name)) => write!(f, "op {op}: {name}"),
            Self::Began(op, intent) => {
                write!(f, "op {op}: {}", format!("{intent:?}").to_lowercase())
            }
            Self::Ended(op, Outcome::Done) => write!(f, "op {op} done"),
            Self::Ended(op, Outcome::Made(sandboxes)) => {
                write!(f, "op {op} made {}", joined(sandboxes))
            }
            Self::Ended(op, Outcome::Exited { output, success }) => {
                write!(f, "op {op} exited, success {success}, {} bytes", output.concat().len())
            }
            Self::Ended(op, Outcome::Followed(events)) => {
                write!(f, "op {op} followed {} events", events.len())
            }
            Self::Fed { op, bytes } => {
                write!(f, "the command of op {op} read {} bytes", bytes.len())
            }
            Self::Ended(op, Outcome::Read(text)) => write!(f, "op {op} read {text:?}"),
            Self::Ended(op, Outcome::Failed(_, text)) => write!(f, "op {op} failed: {text}"),
            Self::Sent(Sent { request, job, method, path, .. }) => {
                write!(f, "#{request} {method} {}{path}", job.as_ref().map_or("", JobId::as_str))
            }
            Self::Answered { request, status: Some(status), .. } => {
                write!(f, "#{request} {status}")
            }
            Self::Answered { request, .. } => write!(f, "#{request} cut"),
            Self::Fault(kind, place) => write!(f, "{}", format!("FAULT {kind} {place}").trim_end()),
            Self::Misdelivered { status } => write!(f, "the wrong job answered {status}"),
            Self::Impostor(job) => write!(f, "job {job} is an impostor"),
            Self::JobUp { capacity: Some(capacity), .. } => {
                write!(f, "up, for {capacity} sandboxes")
            }
            Self::JobUp { .. } => f.write_str("up, dedicated"),
            Self::Retired(job) => write!(f, "host {job} retired"),
            Self::JobDown(_) => f.write_str("down"),
            Self::CellMade { sandbox, .. } => write!(f, "made {sandbox}"),
            Self::CellGone(sandbox) => write!(f, "ended {sandbox}"),
            Self::Ran { sandbox, op } => write!(f, "ran the command of op {op} in {sandbox}"),
            Self::Ended(op, Outcome::Missing(file)) => write!(f, "op {op} did not find {file}"),
            Self::Wrote(cell) => write!(f, "wrote in {cell}"),
            Self::Served(served) => write!(
                f,
                "served {} of generation {}",
                served.claims.identity.sandbox, served.claims.identity.generation
            ),
            Self::Streamed(from) => {
                write!(f, "streamed from {} of generation {}", from.sandbox, from.generation)
            }
            Self::Installed(new) => {
                write!(f, "{} is of generation {}", new.sandbox, new.generation)
            }
            Self::Activated(cell) => write!(f, "{cell} has taken over"),
            Self::OldestKey(job, epoch) => write!(f, "{job} has keys from epoch {epoch}"),
            Self::Calm => f.write_str("faults stop"),
            Self::Mark(mark) => write!(f, "reached {mark:?}"),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:>4}.{:03} {:<12.12} {}",
            self.at_ms / 1000,
            self.at_ms % 1000,
            self.lane,
            self.event
        )
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entries.iter().try_for_each(|entry| writeln!(f, "{entry}"))?;
        writeln!(f, "wire digest {:016x}", self.wire_digest)
    }
}

/// `text` with ids replaced by `job1`, `box1` and so on, in the order in which they appear.
pub fn with_short_ids(text: &str) -> String {
    let mut numbers = [BTreeMap::new(), BTreeMap::new()];
    let mut short = String::new();
    for piece in text.split_inclusive(|c: char| !c.is_ascii_alphanumeric()) {
        let word = piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let kind = [24, 16].iter().position(|len| {
            word.len() == *len && word.bytes().all(|byte| byte.is_ascii_hexdigit())
        });
        match kind {
            Some(kind) => {
                let next = numbers[kind].len() + 1;
                short += &format!(
                    "{}{}{}",
                    ["job", "box"][kind],
                    numbers[kind].entry(word).or_insert(next),
                    &piece[word.len()..]
                );
            }
            None => short += piece,
        }
    }
    short
}
