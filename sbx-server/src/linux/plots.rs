//! What a pooled sandbox takes from its host: uids, a home and a confined supervisor.
//!
//! A few plots are made ahead, and a used one is cleared away after its delete has answered. At
//! both ends its home is parked where only root can go. No plot serves two sandboxes.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags};
use sbx_io::{Doing, lock};
use sbx_protocol::quota::Quota;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::disk;
use super::link::Link;
use super::messages::{Confinement, Role};
use super::uids::{self, UidPair, Uids};
use super::zygote::Zygote;
use crate::blocking::on_thread;

/// Below the homes, so that it is on their filesystem.
pub const PARKED: &str = "/sbx/homes/.parked";
const SPARES: usize = 8;
/// With this many under way, a delete waits for one of them.
const CHORES: u32 = 32;
/// A chore lets the answer go out first, and the command that often follows it.
const CHORE_DELAY: Duration = Duration::from_millis(1);
/// How long killed processes get to disappear.
const SWEEP_WAIT: Duration = Duration::from_secs(10);

pub struct Plots {
    zygote: Arc<Zygote>,
    uids: Arc<Uids>,
    landlock_abi: u32,
    /// Oldest first.
    spares: Mutex<VecDeque<Plot>>,
    /// Held while spares are being made, and closed when the host ends.
    restocking: Arc<Semaphore>,
    chores: Arc<Semaphore>,
}

pub struct Plot {
    pub confinement: Confinement,
    pub link: Arc<Link>,
}

impl Plots {
    pub fn new(zygote: Arc<Zygote>, uids: Arc<Uids>, landlock_abi: u32) -> Arc<Self> {
        Arc::new(Self {
            zygote,
            uids,
            landlock_abi,
            spares: Mutex::default(),
            restocking: Arc::new(Semaphore::new(1)),
            chores: Arc::new(Semaphore::new(CHORES as usize)),
        })
    }

    /// A plot whose home is at `home`. On failure nothing is left of it.
    pub async fn take(self: &Arc<Self>, quota: Quota, home: PathBuf) -> io::Result<Plot> {
        let mut plot = match self.spare(quota).await {
            Some(spare) => spare,
            None => self.build(quota).await?,
        };
        if let Err(error) = rename(&plot.confinement.home, &home) {
            self.discard(plot).await;
            return Err(error).doing("making the home");
        }
        plot.confinement.home = home;
        if let Ok(turn) = self.restocking.clone().try_acquire_owned() {
            sbx_io::spawn(self.clone().restock(quota, turn));
        }
        Ok(plot)
    }

    async fn spare(self: &Arc<Self>, quota: Quota) -> Option<Plot> {
        let fits = |spare: &Plot| spare.confinement.quota == quota;
        loop {
            let spare = {
                let mut spares = lock(&self.spares);
                // If none fits, the oldest makes room for one that will.
                let oldest = (spares.len() >= SPARES).then_some(0);
                let index = spares.iter().position(fits).or(oldest)?;
                spares.remove(index)?
            };
            let uid = spare.confinement.uids.sandbox();
            if fits(&spare) && !spare.link.is_over() && uids::has_no_process(uid) {
                return Some(spare);
            }
            self.discard(spare).await;
        }
    }

    /// A failure is left for the next create to meet, and to report.
    async fn restock(self: Arc<Self>, quota: Quota, _turn: OwnedSemaphorePermit) {
        sleep(CHORE_DELAY).await;
        while lock(&self.spares).len() < SPARES
            && let Ok(plot) = self.build(quota).await
        {
            lock(&self.spares).push_back(plot);
        }
    }

    async fn build(self: &Arc<Self>, quota: Quota) -> io::Result<Plot> {
        let uids = self.uids.take()?;
        let confinement =
            Confinement { uids, home: parked(uids), quota, landlock_abi: self.landlock_abi };
        match self
            .zygote
            .fork(&Role::Pooled { confinement: confinement.clone(), is_new: true })
            .await
        {
            Ok(supervisor) => Ok(Plot { confinement, link: Link::new(supervisor) }),
            Err(error) => {
                self.clear_away(uids, None).await;
                Err(error)
            }
        }
    }

    /// For one that has never run anything.
    async fn discard(self: &Arc<Self>, plot: Plot) {
        self.clear_away(plot.confinement.uids, Some(plot.link)).await;
    }

    /// Through the supervisor, which also reports each exit; failing that, without it.
    pub async fn end_processes(&self, uids: UidPair, link: &Link) -> io::Result<()> {
        match link.end().await && uids::has_no_process(uids.sandbox()) {
            true => Ok(()),
            false => self.sweep(uids).await,
        }
    }

    async fn sweep(&self, uids: UidPair) -> io::Result<()> {
        self.zygote.fork(&Role::Sweeper(uids)).await?;
        let gone = async {
            while !uids::has_no_process(uids.sandbox()) {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(SWEEP_WAIT, gone).await.doing("waiting for its processes to end")
    }

    /// `Ok` means that no process of the sandbox is left or can start, and that its home is out of reach.
    pub async fn give_back(
        self: &Arc<Self>,
        Confinement { uids, home, .. }: &Confinement,
        link: Option<Arc<Link>>,
    ) -> io::Result<()> {
        if let Some(link) = &link
            && !(link.seal() && uids::has_no_process(uids.sandbox()))
        {
            self.end_processes(*uids, link).await?;
        }
        // On a full disk, even a new name may not fit.
        if rename(home, &parked(*uids)).is_err() {
            let home = home.clone();
            on_thread(move || disk::remove_home(&home)).await.doing("removing the home")?;
        }
        self.clear_away(*uids, link).await;
        Ok(())
    }

    /// Returns once the work is under way. If it fails, the uids are never used again.
    async fn clear_away(self: &Arc<Self>, uids: UidPair, link: Option<Arc<Link>>) {
        let (plots, chore) = (self.clone(), self.chores.clone().acquire_owned().await);
        sbx_io::spawn(async move {
            sleep(CHORE_DELAY).await;
            if let Some(link) = link
                && !link.end().await
            {
                // Should the supervisor outlast this too, `Uids` passes over its uid.
                let _ = plots.sweep(uids).await;
            }
            let removed = on_thread(move || disk::remove_home(&parked(uids))).await;
            if let Err(error) = removed.and_then(|()| plots.uids.give_back(uids)) {
                eprintln!("sbx-server: cannot remove {PARKED}/{}: {error}", uids.sandbox());
            }
            drop(chore);
        });
    }

    /// Returns once the spares and every parked home are gone.
    pub async fn close(self: &Arc<Self>) {
        let _turn = self.restocking.acquire().await;
        self.restocking.close();
        let spares = std::mem::take(&mut *lock(&self.spares));
        for spare in spares {
            self.discard(spare).await;
        }
        drop(self.chores.acquire_many(CHORES).await);
    }
}

fn parked(uids: UidPair) -> PathBuf {
    format!("{PARKED}/{}", uids.sandbox()).into()
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    Ok(rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
}
