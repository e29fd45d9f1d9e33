//! The part of the Hugging Face Jobs API that sandboxes use.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::env::{self, Env};
use crate::ids::{JobId, is_label_text};
use crate::json::Invalid;
use crate::limits;
use crate::volume::Volume;

pub type Labels = BTreeMap<String, String>;

pub fn check_labels(labels: &Labels) -> Result<(), Invalid> {
    if labels.len() > limits::LABELS {
        return Err(Invalid::field("labels", format!("more than {}", limits::LABELS)));
    }
    match labels
        .iter()
        .find(|(name, value)| name.is_empty() || !is_label_text(name) || !is_label_text(value))
    {
        Some((name, value)) => Err(Invalid::field(
            "labels",
            format!("{name:?}={value:?}: use up to 100 letters, digits, '-' or '_'"),
        )),
        None => Ok(()),
    }
}

pub const SCHEDULING_TIMEOUT_SECS: std::ops::RangeInclusive<u64> = 5..=86_400;

/// The namespace that stands for the caller's own.
pub const OWN_NAMESPACE: &str = "me";

/// An image whose name begins with one of these is a Space's.
const SPACE_PREFIXES: [&str; 2] = ["hf.co/spaces/", "huggingface.co/spaces/"];

fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    json: D,
) -> Result<T, D::Error> {
    Option::deserialize(json).map(Option::unwrap_or_default)
}

/// What a job runs: the part of a spec that the API reports back.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Workload {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub docker_image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub space_id: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub command: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub arguments: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub flavor: String,
    #[serde(deserialize_with = "env::deserialize")]
    pub environment: Env,
    #[serde(deserialize_with = "or_default")]
    pub labels: Labels,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Volume>,
    /// A job that is still being scheduled by then fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduling_timeout_seconds: Option<u64>,
}

impl Workload {
    pub fn image(&self) -> Option<String> {
        let space = || Some(format!("{}{}", SPACE_PREFIXES[0], self.space_id.as_ref()?));
        self.docker_image.clone().or_else(space)
    }

    pub fn set_image(&mut self, image: &str) {
        self.space_id = space_of(image).map(Into::into);
        self.docker_image = self.space_id.is_none().then(|| image.into());
    }
}

/// The Space that `image` names, if it names one.
pub fn space_of(image: &str) -> Option<&str> {
    let image = image.strip_prefix("https://").unwrap_or(image);
    SPACE_PREFIXES.iter().find_map(|prefix| image.strip_prefix(prefix))
}

/// No `Debug`: it holds secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct JobSpec {
    #[serde(flatten)]
    pub workload: Workload,
    #[serde(deserialize_with = "env::deserialize")]
    pub secrets: Env,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u64>,
    pub expose: Expose,
    /// What else was asked for, such as `ssh`.
    #[serde(flatten)]
    pub others: BTreeMap<String, serde_json::Value>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Expose {
    pub ports: Vec<u16>,
    pub ports_public: Vec<u16>,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Durations {
    pub scheduling_secs: u64,
    /// Absent until it has been scheduled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running_secs: Option<u64>,
    pub total_secs: u64,
}

/// What the stock client shows of a job's past. Ours does not read it.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub durations: Durations,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub id: JobId,
    pub owner: Account,
    pub initiator: Option<Initiator>,
    pub status: Status,
    pub created_at: Timestamp,
    #[serde(flatten, skip_deserializing)]
    pub history: Option<History>,
    #[serde(flatten)]
    pub workload: Workload,
}

impl Job {
    /// Oldest first, then by id: the one order on which all clients agree.
    pub fn by_rank(a: &Self, b: &Self) -> std::cmp::Ordering {
        (a.created_at, &a.id).cmp(&(b.created_at, &b.id))
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.workload.labels.get(name).map(String::as_str)
    }
}

/// A job's owner, and the answer of `whoami-v2`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub id: String,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Initiator {
    #[serde(rename = "type")]
    pub kind: String,
    pub id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub stage: Stage,
    pub message: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub expose_urls: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Stage {
    Scheduling,
    Running,
    Completed,
    Canceled,
    Error,
    Deleted,
    /// One that the service has gained since.
    #[serde(other)]
    Unknown,
}

impl Stage {
    pub fn is_terminal(self) -> bool {
        !matches!(self, Self::Scheduling | Self::Running | Self::Unknown)
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One `data:` event of a job's logs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogLine {
    pub data: String,
    pub timestamp: Timestamp,
}

/// RFC 3339 ending in `Z`, the only form that the stock client reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub SystemTime);

impl Timestamp {
    pub fn as_millis(self) -> u128 {
        self.0.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        json.collect_str(&humantime::format_rfc3339_millis(self.0))
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        let text = String::deserialize(json)?;
        humantime::parse_rfc3339(&text).map(Self).map_err(serde::de::Error::custom)
    }
}

/// The first label of the host name under which the Jobs proxy serves a job's port.
pub fn exposed_label(job: &JobId, port: u16) -> String {
    format!("{job}--{port}")
}

/// The inverse of [`exposed_label`], given the whole host name.
pub fn parse_exposed_host(host: &str) -> Option<(JobId, u16)> {
    let (job, port) = host.split_once('.')?.0.rsplit_once("--")?;
    Some((job.parse().ok()?, port.parse().ok()?))
}
