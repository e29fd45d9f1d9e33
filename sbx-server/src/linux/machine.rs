//! [`Machine`] on Linux: what a host needs before it starts, and the making of each cell.

use std::fs::{DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use sbx_io::{Doing, Random, SystemRandom};
use sbx_protocol::health::Landlock;
use sbx_protocol::ids::MemberId;
use sbx_protocol::job_settings::var;
use sbx_protocol::pool::{self, MemberInfo};
use sbx_protocol::token::hex_digest;

use super::cell::LinuxCell;
use super::messages::Confinement;
use super::uids::Uids;
use super::zygote::Zygote;
use super::{ruleset, sys};
use crate::Config;
use crate::seams::{Cell, Machine, Quota};

const STATE: &str = "/sbx";
const HOMES: &str = "/sbx/homes";
const UID_CLAIMS: &str = "/sbx/uids.lock";

pub struct LinuxMachine {
    zygote: Arc<Zygote>,
    landlock_abi: u32,
    /// The job's limit on open files, before the server raised its own.
    open_files: Option<u64>,
    /// Only on a host.
    uids: Option<Arc<Uids>>,
    /// Only on a host in a job: a file that exists once the host is retired.
    retirement: Option<PathBuf>,
}

impl LinuxMachine {
    pub fn dedicated(open_files: Option<u64>) -> Self {
        Self {
            zygote: Arc::default(),
            landlock_abi: sys::landlock_abi(),
            open_files,
            uids: None,
            retirement: None,
        }
    }

    /// Fails unless a sandbox can really be confined here.
    pub async fn host(config: &Config, allow_unconfined: bool) -> io::Result<Self> {
        let mut machine = Self::dedicated(None);
        let (abi, needed) = (machine.landlock_abi, config.min_landlock_abi.max(1));
        if abi < needed && !allow_unconfined {
            return Err(io::Error::other(format!(
                "a host needs Landlock ABI {needed}, and this kernel has {abi}; \
                 lower SBX_MIN_LANDLOCK_ABI or pass --allow-unconfined to accept weaker isolation"
            )));
        }
        for dir in [STATE, HOMES] {
            make_private_dir(Path::new(dir))
                .doing(format_args!("a host needs root, to make {dir}"))?;
        }
        machine.uids = Some(Arc::new(Uids::open(Path::new(UID_CLAIMS)).doing(UID_CLAIMS)?));
        let name =
            |job: &String| hex_digest(&[job.as_bytes(), &config.address.port().to_be_bytes()]);
        machine.retirement = config
            .job_env
            .get(var::JOB_ID)
            .map(|job| format!("{STATE}/retired-{}", name(job)).into());
        if let Err(error) = machine.try_a_sandbox().await {
            if !allow_unconfined {
                return Err(error);
            }
            eprintln!("sbx-server: going on without Landlock: {error}");
            machine.landlock_abi = 0;
            machine.try_a_sandbox().await?;
        }
        Ok(machine)
    }

    async fn try_a_sandbox(&self) -> io::Result<()> {
        let id = MemberId::from_random(<dyn Random>::bytes(&SystemRandom));
        let quota = Quota { processes: 1, data_mb_per_process: None };
        let (cell, _) = self.confine(&id, quota).await.doing("cannot confine a sandbox")?;
        cell.destroy().await
    }
}

/// Others may pass through it, but neither list nor change it.
fn make_private_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o711).create(dir)?;
    if std::fs::metadata(dir)?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    std::fs::set_permissions(dir, Permissions::from_mode(0o711))
}

#[async_trait]
impl Machine for LinuxMachine {
    fn landlock(&self) -> Landlock {
        Landlock { abi: self.landlock_abi, features: ruleset::features(self.landlock_abi) }
    }

    fn keep_retired(&self) -> io::Result<()> {
        self.retirement.iter().try_for_each(|file| std::fs::write(file, ""))
    }

    fn was_retired(&self) -> bool {
        self.retirement.as_ref().is_some_and(|file| file.exists())
    }

    async fn whole(&self) -> io::Result<Arc<dyn Cell>> {
        Ok(Arc::new(LinuxCell::dedicated(self.zygote.clone(), self.open_files).await?))
    }

    async fn confine(
        &self,
        id: &MemberId,
        quota: Quota,
    ) -> io::Result<(Arc<dyn Cell>, MemberInfo)> {
        let uids =
            self.uids.clone().ok_or_else(|| io::Error::other("this server is not a host"))?;
        let home = format!("{HOMES}/{id}");
        let landlock_abi = self.landlock_abi;
        let confinement =
            Confinement { uids: uids.take()?, home: home.clone().into(), quota, landlock_abi };
        let info = MemberInfo {
            id: id.clone(),
            uid: confinement.uids.sandbox(),
            home,
            confinement: match landlock_abi {
                0 => pool::Confinement::UidOnly,
                _ => pool::Confinement::Landlock,
            },
            network: None,
        };
        Ok((Arc::new(LinuxCell::pooled(self.zygote.clone(), uids, confinement).await?), info))
    }
}
