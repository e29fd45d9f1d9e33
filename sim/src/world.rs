//! One simulation: a hub with the Jobs API and proxy, the jobs that it starts, and clients.

use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use sbx_client::{Client, Timing};
use sbx_io::lock;
use sbx_jobs::{JobsService, ProxyOrigin, Settings};
use sbx_protocol::jobs::Job;
use tokio::sync::mpsc;

use crate::fakes::{Boot, Mishap, SimClock, SimLauncher};
use crate::faults::{self, account};
use crate::scene::{HUB, ORGANISATION};
use crate::trace::Event;
use crate::{Scene, Trace};

#[derive(Debug, Clone)]
pub struct Setup {
    pub seed: u64,
    pub timing: Timing,
    /// From a job's creation until its server listens.
    pub scheduling: Duration,
    /// One way, between a client and the hub. Jobs are beside the hub.
    pub latency: std::ops::RangeInclusive<Duration>,
    /// Each hop takes at least this long.
    pub tick: Duration,
    /// Jobs on one page of a list.
    pub page_size: usize,
}

impl Setup {
    /// The shipped timing, and the 105 ms round trip and 5.8 s boot that Hugging Face publishes.
    pub fn realistic(seed: u64) -> Self {
        let (one_way, tick) = (Duration::from_micros(52_500), Duration::from_millis(5));
        Self {
            seed,
            timing: Timing::default(),
            scheduling: Duration::from_millis(5800),
            latency: one_way..=one_way,
            tick,
            page_size: 100,
        }
    }
}

pub struct World {
    sim: turmoil::Sim<'static>,
    scene: Arc<Scene>,
    hub: Arc<JobsService>,
    /// How many of the scene's boots have a host.
    booted: usize,
    running: Vec<Arc<Boot>>,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let mut sim = turmoil::Builder::new()
            .rng_seed(setup.seed)
            .epoch(UNIX_EPOCH + Duration::from_secs(1_800_000_000))
            .simulation_duration(Duration::from_secs(7200))
            .tick_duration(setup.tick)
            .min_message_latency(*setup.latency.start())
            .max_message_latency(*setup.latency.end())
            .tcp_capacity(4096)
            .build();
        let (faults, injected) = mpsc::unbounded_channel();
        let scene = Scene::new(setup.seed, setup.timing, faults);
        let settings = Settings {
            organisation: Some(account(ORGANISATION)),
            proxy: ProxyOrigin { scheme: "http", authority: "jobs.test".into() },
            page_size: setup.page_size,
            create_wait: Duration::ZERO,
            proxy_delay: None,
        };
        let launcher = Arc::new(SimLauncher { scene: scene.clone(), scheduling: setup.scheduling });
        let hub = JobsService::new(
            settings,
            launcher,
            Arc::new(SimClock::default()),
            scene.random.clone(),
        );
        let once = Mutex::new(Some((scene.clone(), hub.clone(), injected)));
        sim.host(HUB, move || {
            let parts = lock(&once).take();
            async move {
                let (scene, hub, injected) = parts.ok_or("the hub never restarts")?;
                faults::serve_hub(scene, hub, injected).await
            }
        });
        Self { sim, scene, hub, booted: 0, running: Vec::new() }
    }

    pub fn scene(&self) -> &Arc<Scene> {
        &self.scene
    }

    /// Adds a machine that runs `work` with a client of its own.
    pub fn client<F>(&mut self, name: &str, work: impl FnOnce(Client, Arc<Scene>) -> F + 'static)
    where
        F: Future<Output = turmoil::Result> + 'static,
    {
        let (scene, lane) = (self.scene.clone(), name.to_owned());
        self.sim.client(name, async move { work(scene.client(&lane), scene).await });
    }

    /// Runs until every client is done.
    pub fn run(&mut self) -> turmoil::Result {
        self.run_for(Duration::MAX)
    }

    /// Like [`Self::run`], but gives up after `limit`.
    pub fn run_for(&mut self, limit: Duration) -> turmoil::Result {
        let began = self.elapsed();
        while !self.step()? {
            if self.elapsed() - began > limit {
                return Err(format!("the clients were not done after {limit:?}").into());
            }
        }
        Ok(())
    }

    /// Runs until no job is left, or for `limit`.
    pub fn drain(&mut self, limit: Duration) -> turmoil::Result {
        let deadline = self.elapsed() + limit;
        while (self.hub.has_live_jobs() || !self.running.is_empty()) && self.elapsed() < deadline {
            self.step()?;
        }
        Ok(())
    }

    /// Only here, between two steps, can a host be added or crashed.
    fn step(&mut self) -> turmoil::Result<bool> {
        let done = self.sim.step()?;
        let now = self.sim.elapsed();
        self.running.retain(|boot| match boot.take_mishap() {
            None => true,
            Some(Mishap::Restart) => {
                self.sim.bounce(boot.job.as_str());
                true
            }
            Some(Mishap::End) => {
                self.sim.crash(boot.job.as_str());
                self.scene.record_at(now, boot.job.as_str(), Event::JobDown(boot.job.clone()));
                boot.note_crash();
                false
            }
        });
        let new = lock(&self.scene.boots)[self.booted..].to_vec();
        self.booted += new.len();
        for boot in new {
            let (software, scene) = (boot.clone(), self.scene.clone());
            self.sim.host(boot.job.as_str(), move || software.clone().serve(scene.clone()));
            self.sim.set_link_latency(HUB, boot.job.as_str(), Duration::ZERO);
            self.running.push(boot);
        }
        Ok(done)
    }

    pub fn elapsed(&self) -> Duration {
        self.sim.elapsed()
    }

    /// Newest first.
    pub fn jobs(&self) -> Vec<Job> {
        self.hub.jobs()
    }

    pub fn trace(&self) -> Trace {
        self.scene.trace()
    }
}
