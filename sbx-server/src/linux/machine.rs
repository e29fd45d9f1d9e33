//! [`Machine`] on Linux: what a host needs before it starts, and the making of each cell.

use std::fs::{DirBuilder, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use sbx_io::{Doing, Random, SystemRandom, planted};
use sbx_protocol::health::Landlock;
use sbx_protocol::ids::MemberId;
use sbx_protocol::job_settings::var;
use sbx_protocol::network::Rules;
use sbx_protocol::pool::{self, CreateRequest, MemberInfo};
use sbx_protocol::quota::Quota;
use sbx_protocol::token::hex_digest;

use super::broker::{Broker, GuardedPorts};
use super::cell::{LinuxCell, NO_POLICY, Pooled};
use super::link::Link;
use super::messages::Role;
use super::meter::{Account, Meter};
use super::plots::{PARKED, Plot, Plots};
use super::uids::Uids;
use super::zygote::Zygote;
use super::{names, preload, ruleset};
use crate::Config;
use crate::blocking::on_thread;
use crate::seams::{Cell, Machine};

const STATE: &str = "/sbx";
const HOMES: &str = "/sbx/homes";
const UID_CLAIMS: &str = "/sbx/uids.lock";

pub struct LinuxMachine {
    zygote: Arc<Zygote>,
    broker: Option<Arc<Broker>>,
    landlock_abi: u32,
    is_in_a_job: bool,
    /// The job's limit on open files, before the server raised its own.
    open_files: Option<u64>,
    host: Option<(Arc<Plots>, Meter)>,
    /// Only on a host in a job: a file that exists once the host is retired.
    retirement: Option<PathBuf>,
    preload: Option<String>,
}

impl LinuxMachine {
    pub fn dedicated(config: &Config, landlock_abi: u32, open_files: Option<u64>) -> Self {
        let is_policed = config.network.is_some() && landlock_abi >= ruleset::BROKER_ABI;
        let broker = is_policed.then(|| Broker::new(None));
        Self {
            zygote: Zygote::new(false, broker.clone()),
            broker,
            landlock_abi,
            is_in_a_job: config.job_env.contains_key(var::JOB_ID),
            open_files,
            host: None,
            retirement: None,
            preload: None,
        }
    }

    /// Fails unless a sandbox can really be confined here. `port` is the one that we listen on.
    pub async fn host(
        config: &Config,
        abi: u32,
        port: u16,
        allow_unconfined: bool,
    ) -> io::Result<Self> {
        let mut machine = Self::dedicated(config, abi, None);
        let needed = config.min_landlock_abi.max(1);
        if abi < needed && !allow_unconfined {
            return Err(io::Error::other(format!(
                "a host needs Landlock ABI {needed}, and this kernel has {abi}; \
                 lower SBX_MIN_LANDLOCK_ABI or pass --allow-unconfined to accept weaker isolation"
            )));
        }
        for dir in [STATE, HOMES, preload::DIR] {
            make_private_dir(Path::new(dir), 0o711)
                .doing(format_args!("a host needs root, to make {dir}"))?;
        }
        make_private_dir(Path::new(PARKED), 0o700).doing(PARKED)?;
        let uids = Arc::new(Uids::open(Path::new(UID_CLAIMS)).doing(UID_CLAIMS)?);
        machine.preload = Some(preload::install().doing(preload::DIR)?);
        if abi >= ruleset::BROKER_ABI {
            machine.broker = Some(Broker::new(Some(GuardedPorts::new(port)?)));
        }
        machine.zygote = Zygote::new(true, machine.broker.clone());
        machine.host =
            Some((Plots::new(machine.zygote.clone(), uids.clone(), abi), Meter::start(HOMES)?));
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
            eprintln!("sbx-server: going on without Landlock and seccomp: {error}");
            (machine.landlock_abi, machine.broker, machine.zygote) =
                (0, None, Zygote::new(false, None));
            if let Some((plots, _)) = &mut machine.host {
                *plots = Plots::new(machine.zygote.clone(), uids, 0);
            }
            machine.try_a_sandbox().await?;
        }
        Ok(machine)
    }

    async fn try_a_sandbox(&self) -> io::Result<()> {
        let id = MemberId::from_random(<dyn Random>::bytes(&SystemRandom));
        match self.confine(&id, CreateRequest::default().quota(), None).await {
            Ok((cell, _)) => cell.destroy().await,
            Err(error) => {
                self.close().await;
                Err(error).doing("cannot confine a sandbox")
            }
        }
    }

    /// Fails if there are `rules` and nothing to hold a sandbox to them.
    fn broker(&self, rules: Option<&Rules>) -> io::Result<Option<&Arc<Broker>>> {
        match &self.broker {
            None if rules.is_some() => Err(io::Error::other(NO_POLICY)),
            broker => Ok(broker.as_ref()),
        }
    }
}

/// Others may at most pass through it, but neither list nor change it.
fn make_private_dir(dir: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(dir)?;
    if std::fs::metadata(dir)?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    std::fs::set_permissions(dir, Permissions::from_mode(mode))
}

#[async_trait]
impl Machine for LinuxMachine {
    fn landlock(&self) -> Landlock {
        Landlock { abi: self.landlock_abi, features: ruleset::features(self.landlock_abi) }
    }

    fn preload(&self) -> Option<&str> {
        self.preload.as_deref()
    }

    fn keep_retired(&self) -> io::Result<()> {
        self.retirement.iter().try_for_each(|file| std::fs::write(file, ""))
    }

    fn was_retired(&self) -> bool {
        self.retirement.as_ref().is_some_and(|file| file.exists())
    }

    async fn pin_name(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let (name, is_in_a_job) = (name.to_owned(), self.is_in_a_job);
        on_thread(move || names::pin(&name, is_in_a_job)).await
    }

    async fn whole(&self, rules: Option<Rules>) -> io::Result<Arc<dyn Cell>> {
        let gate = self.broker(rules.as_ref())?.map(|broker| broker.open_gate(None, rules));
        let role = Role::Dedicated {
            open_files: self.open_files,
            policed_at_abi: gate.as_ref().map(|_| self.landlock_abi),
        };
        let link = Link::new(self.zygote.fork(&role).await?);
        Ok(LinuxCell::new(self.zygote.clone(), role, link, gate, None))
    }

    async fn confine(
        &self,
        id: &MemberId,
        quota: Quota,
        rules: Option<Rules>,
    ) -> io::Result<(Arc<dyn Cell>, MemberInfo)> {
        let (plots, meter) =
            self.host.as_ref().ok_or_else(|| io::Error::other("this server is not a host"))?;
        let (home, broker) = (format!("{HOMES}/{id}"), self.broker(rules.as_ref())?);
        let Plot { confinement, link } = plots.take(quota, home.clone().into()).await?;
        let account = Account::new(confinement.uids.sandbox(), quota, confinement.home.clone());
        let gate = broker.map(|broker| broker.open_gate(Some(account.clone()), rules));
        if !planted("no-meter") {
            meter.watch(&account);
        }
        let info = MemberInfo {
            id: id.clone(),
            uid: account.uid,
            home,
            confinement: match confinement.landlock_abi {
                0 => pool::Confinement::UidOnly,
                _ => pool::Confinement::Landlock,
            },
            network: None,
            origin: None,
        };
        let role = Role::Pooled { confinement: confinement.clone(), is_new: false };
        let pooled = Pooled { plots: plots.clone(), confinement, account };
        Ok((LinuxCell::new(self.zygote.clone(), role, link, gate, Some(pooled)), info))
    }

    async fn close(&self) {
        if let Some((plots, _)) = &self.host {
            plots.close().await;
        }
    }
}
