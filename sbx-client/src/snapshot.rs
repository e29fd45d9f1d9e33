//! A sandbox's files, quotas and policy in one tar file. `docs/lifecycle.md` has the format.

use std::io::{self, SeekFrom};
use std::path::Path;

use sbx_io::Doing;
use sbx_protocol::health::feature;
use sbx_protocol::json;
use sbx_protocol::network::Policy;
use sbx_protocol::quota::Quota;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader, BufWriter};
use tokio_util::io::{InspectReader, InspectWriter};

use crate::{Error, MemberOptions, Sandbox, SandboxPool};

const VERSION: u32 = 1;
const ABOUT: &str = "sbx-snapshot.json";
const HOME: &str = "home.tar";
const SUMS: &str = "SHA256SUMS";
const BLOCK: u64 = 512;
const ABOUT_BYTES: u64 = 1024 * 1024;
const BUFFER_BYTES: usize = 1024 * 1024;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub version: u32,
    pub quota: Quota,
    pub network: Option<Policy>,
    /// The names of the sandbox's own variables. Their values are not kept.
    pub variables: Vec<String>,
}

/// Nothing in it varies but these two, so a reader can check every byte.
fn header(name: &str, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().into()
}

fn padding(size: u64) -> Vec<u8> {
    vec![0; (size.wrapping_neg() % BLOCK) as usize]
}

fn member(name: &str, content: &[u8]) -> Vec<u8> {
    [&header(name, content.len() as u64), content, &padding(content.len() as u64)].concat()
}

/// All that follows the home.
fn trailer(about: &[u8], home: Sha256, home_bytes: u64) -> Vec<u8> {
    let sums = format!(
        "{}  {ABOUT}\n{}  {HOME}\n",
        hex::encode(Sha256::digest(about)),
        hex::encode(home.finalize())
    );
    [padding(home_bytes), member(SUMS, sums.as_bytes()), vec![0; 1024]].concat()
}

impl Sandbox {
    /// Writes the files of a pooled sandbox as they are at one moment: it is frozen until they have
    /// been read. `path` is replaced only by a whole snapshot, which only its owner can read.
    pub async fn snapshot(&self, path: impl AsRef<Path>) -> Result<SnapshotInfo, Error> {
        self.in_pool(feature::FORK)?;
        let (path, options) = (path.as_ref(), self.manifest().await?.options);
        if path.metadata().is_ok_and(|old| !old.is_file()) {
            return Err(Error::Invalid(format!("{} is not a regular file", path.display())));
        }
        let info = SnapshotInfo {
            version: VERSION,
            quota: options.quota(),
            network: options.network,
            variables: options.env.into_keys().collect(),
        };
        let unwritable =
            |error: io::Error| io::Error::other(format!("{}: {}", path.display(), error.kind()));
        let staging = tempfile::Builder::new()
            .prefix(".sbx-")
            .tempfile_in(path.parent().unwrap_or(path))
            .map_err(unwritable)?;
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, File::from_std(staging.reopen()?));
        let about = json::to_line(&info);
        let front = member(ABOUT, &about);
        file.write_all(&[&front[..], &header(HOME, 0)].concat()).await?;

        let (mut hash, mut size) = (Sha256::new(), 0);
        let count = |piece: &[u8]| {
            hash.update(piece);
            size += piece.len() as u64;
        };
        self.pack_frozen(InspectWriter::new(&mut file, count)).await?;
        file.write_all(&trailer(&about, hash, size)).await?;
        file.seek(SeekFrom::Start(front.len() as u64)).await?;
        file.write_all(&header(HOME, size)).await?;
        file.flush().await?;
        file.get_ref().sync_all().await?;
        staging.persist(path).doing(path.display())?;
        Ok(info)
    }
}

/// A snapshot whose every byte has been checked.
pub struct Snapshot {
    pub info: SnapshotInfo,
    file: std::fs::File,
    home: std::ops::Range<u64>,
}

impl Snapshot {
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = File::open(path).await.doing(path.display())?;
        Self::check(file).await.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::Invalid(format!("{}: it is no snapshot, or is cut short", path.display()))
            }
            io::ErrorKind::InvalidData => Error::Invalid(format!("{}: {error}", path.display())),
            kind => io::Error::new(kind, format!("{}: {error}", path.display())).into(),
        })
    }

    async fn check(file: File) -> io::Result<Self> {
        let refuse = |why: &str| io::Error::new(io::ErrorKind::InvalidData, why);
        let mut file = BufReader::with_capacity(BUFFER_BYTES, file);
        let size_of = async |file: &mut BufReader<File>, name| {
            let mut block = [0; 512];
            file.read_exact(&mut block).await?;
            io::Result::Ok(
                tar::Header::from_byte_slice(&block)
                    .size()
                    .ok()
                    .filter(|size| header(name, *size) == block),
            )
        };
        let size = size_of(&mut file, ABOUT).await?.filter(|size| *size <= ABOUT_BYTES);
        let size = size
            .ok_or_else(|| refuse("it is no snapshot, or is damaged, compressed or packed anew"))?;
        let mut about = vec![0; usize::try_from(size).unwrap_or(0) + padding(size).len()];
        file.read_exact(&mut about).await?;
        let is_padded = about.split_off(about.len() - padding(size).len()) == padding(size);
        let version = serde_json::from_slice::<serde_json::Value>(&about)
            .ok()
            .and_then(|about| about["version"].as_u64());
        if let Some(version) = version.filter(|version| *version > VERSION.into()) {
            return Err(refuse(&format!("it is of version {version}, which needs a newer sbx")));
        }

        let damaged = || refuse("it is damaged or cut short: its checksums do not match");
        let home_bytes =
            size_of(&mut file, HOME).await?.filter(|_| is_padded).ok_or_else(damaged)?;
        let (mut hash, mut rest) = (Sha256::new(), Vec::new());
        tokio::io::copy(
            &mut InspectReader::new((&mut file).take(home_bytes), |piece| hash.update(piece)),
            &mut tokio::io::sink(),
        )
        .await?;
        (&mut file).take(ABOUT_BYTES).read_to_end(&mut rest).await?;
        if rest != trailer(&about, hash, home_bytes) {
            return Err(damaged());
        }
        let info = serde_json::from_slice(&about).map_err(|error| refuse(&error.to_string()))?;
        let start = 2 * BLOCK + size.next_multiple_of(BLOCK);
        Ok(Self { info, file: file.into_inner().into_std().await, home: start..start + home_bytes })
    }
}

impl SandboxPool {
    /// A new sandbox with the snapshot's files, and its quotas and policy unless `options` has others.
    /// On an error there is none.
    pub async fn restore(
        &self,
        snapshot: Snapshot,
        options: MemberOptions,
    ) -> Result<Sandbox, Error> {
        let Snapshot { info: SnapshotInfo { quota, network, .. }, file, home } = snapshot;
        if options.key.is_some() {
            return Err(Error::Invalid(
                "a key could find a sandbox that has files of its own".into(),
            ));
        }
        let mut file = File::from_std(file);
        file.seek(SeekFrom::Start(home.start)).await?;
        let options = MemberOptions {
            max_procs: options.max_procs.or(Some(quota.max_procs)),
            max_mem_mb: options.max_mem_mb.or(Some(quota.max_mem_mb)),
            max_disk_mb: options.max_disk_mb.or(Some(quota.max_disk_mb)),
            network: options.network.or(network),
            ..options
        };
        let sandbox = self.sandbox(options).await?;
        match sandbox.files().unpack(".", file.take(home.end - home.start)).await {
            Ok(()) => Ok(sandbox),
            Err(error) => (sandbox.kill().await, Err(error)).1,
        }
    }
}
