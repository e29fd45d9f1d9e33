//! The file API's responses.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ids::UploadId;

/// The header of a read that tells one file from another that replaced it at the same path.
pub const IDENTITY_HEADER: &str = "x-sandbox-file";

/// Permission bits, written in octal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mode(u32);

#[derive(Debug, thiserror::Error)]
#[error("expected an octal mode up to 7777")]
pub struct InvalidMode;

impl Mode {
    /// Keeps only the permission bits of `st_mode`.
    pub const fn new(bits: u32) -> Self {
        Self(bits & 0o7777)
    }

    pub const fn bits(self) -> u32 {
        self.0
    }
}

impl FromStr for Mode {
    type Err = InvalidMode;

    fn from_str(text: &str) -> Result<Self, InvalidMode> {
        let bits = u32::from_str_radix(text, 8).ok().filter(|bits| *bits <= 0o7777);
        bits.map(Self).ok_or(InvalidMode)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:o}", self.0)
    }
}

impl TryFrom<String> for Mode {
    type Error = InvalidMode;

    fn try_from(text: String) -> Result<Self, InvalidMode> {
        text.parse()
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        mode.to_string()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Also a FIFO, a socket or a device: the protocol has no other word for them.
    File,
    Dir,
    Symlink,
}

/// The stock client fails on any further key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub path: String,
    #[serde(rename = "type")]
    pub kind: Kind,
    pub size: u64,
    pub mtime_ms: i64,
    pub mode: Mode,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub entries: Vec<Entry>,
    pub truncated: bool,
    pub next: Option<String>,
}

impl Page {
    /// Compiled here, as [`crate::event::Event::to_line`] is.
    #[inline(never)]
    pub fn to_json(&self) -> Vec<u8> {
        crate::json::to_vec(self)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Written {
    pub path: String,
    /// The bytes of this request.
    pub size: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Deleted {
    pub deleted: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Created {
    pub created: String,
}

/// Extension `uploads`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Upload {
    pub id: UploadId,
    pub path: String,
}

/// One line of the builtin `watch`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    pub path: String,
    pub is_dir: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    /// Always the first: every change from now on is reported.
    Watching,
    /// Also what a rename has put there, in place of an earlier file or not.
    Created,
    /// Its content or its attributes.
    Modified,
    /// Also what was renamed.
    Removed,
    /// Changes came faster than they were read, and some are missing.
    Overflow,
}
