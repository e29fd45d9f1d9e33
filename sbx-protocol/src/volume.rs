//! A repository or a bucket of the Hub, mounted in a job.

use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::json::Invalid;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// `model`, `dataset`, `space` or `bucket`.
    #[serde(rename = "type", default)]
    pub kind: String,
    /// `OWNER/NAME`.
    pub source: String,
    pub mount_path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// Only a bucket can be written, and by default it can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    /// A folder of the source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

/// The kind that a path on the Hub begins with, and the rest.
fn split_kind(path: &str) -> (&'static str, &str) {
    let rest = |kind: &'static str| Some((kind, path.strip_prefix(kind)?.strip_prefix("s/")?));
    ["model", "dataset", "space", "bucket"].into_iter().find_map(rest).unwrap_or(("model", path))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

impl Volume {
    /// The folder of the file that the Hub serves at `path`, such as `o/r/resolve/main/file`.
    pub fn holding(path: &str, mount_path: &str) -> Option<Self> {
        let (kind, path) = split_kind(path);
        let mut parts = path.split('/');
        let (owner, name) = (parts.next()?, parts.next()?);
        parts.next().filter(|word| *word == "resolve")?;
        let revision = if kind == "bucket" { None } else { Some(decode(parts.next()?)) };
        parts.next_back()?;
        let folder = decode(&parts.collect::<Vec<_>>().join("/"));
        Some(Self {
            kind: kind.into(),
            source: format!("{owner}/{name}"),
            mount_path: mount_path.into(),
            revision,
            read_only: Some(true),
            path: Some(folder).filter(|folder| !folder.is_empty()),
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("hf://")?;
        let (text, read_only) = match text.rsplit_once(':') {
            Some((rest, access @ ("ro" | "rw"))) => (rest, Some(access == "ro")),
            _ => (text, None),
        };
        let (location, mount_path) = text.rsplit_once(":/")?;
        let (kind, location) = split_kind(location.trim_matches('/'));
        let mut parts = location.split('/');
        let (owner, name) = (parts.next()?, parts.next()?);
        let (name, revision) = match name.split_once('@') {
            // Such as `refs/pr/3`.
            Some((name, "refs")) => {
                (name, Some(format!("refs/{}/{}", parts.next()?, parts.next()?)))
            }
            Some((name, revision)) => (name, Some(decode(revision))),
            None => (name, None),
        };
        let is_whole = [owner, name, mount_path, revision.as_deref().unwrap_or("main")]
            .iter()
            .all(|part| !part.is_empty());
        let is_possible =
            if kind == "bucket" { revision.is_none() } else { read_only != Some(false) };
        (is_whole && is_possible).then(|| Self {
            kind: kind.into(),
            source: format!("{owner}/{name}"),
            mount_path: format!("/{mount_path}"),
            revision,
            read_only,
            path: Some(parts.collect::<Vec<_>>().join("/")).filter(|path| !path.is_empty()),
        })
    }
}

impl FromStr for Volume {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let form = "expected hf://[datasets/|spaces/]OWNER/NAME[@REVISION][/FOLDER]:/PATH, \
                    or hf://buckets/OWNER/NAME[/FOLDER]:/PATH[:ro|:rw]";
        Self::parse(text).ok_or_else(|| Invalid(form.into()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_download_path_names_the_folder_to_mount() {
        let holding = |path| json!(Volume::holding(path, "/m"));
        assert_eq!(
            holding("o/r/resolve/refs%2Fpr%2F1/bin/server"),
            json!({"type": "model", "source": "o/r", "mountPath": "/m", "revision": "refs/pr/1", "readOnly": true, "path": "bin"})
        );
        assert_eq!(
            holding("buckets/o/b/resolve/server"),
            json!({"type": "bucket", "source": "o/b", "mountPath": "/m", "readOnly": true})
        );
        for other in ["o/r/blob/main/server", "o/r/resolve/main", "server"] {
            assert_eq!(holding(other), json!(null), "{other}");
        }
    }

    #[test]
    fn what_cannot_be_mounted_is_refused() {
        for text in [
            "./data:/data",
            "hf://o:/m",
            "hf://o/r",
            "hf://o/r:m",
            "hf://o/r:/",
            "hf://o/r@:/m",
            "hf://o/r:/m:rw",
            "hf://buckets/o/b@main:/m",
        ] {
            assert!(text.parse::<Volume>().is_err(), "{text}");
        }
    }
}
