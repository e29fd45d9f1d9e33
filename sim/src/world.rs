//! One simulation: a Jobs API, the jobs that it starts, and any number of clients.

use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use sbx_client::{Client, Seams, Token};
use sbx_io::{HttpClient, Random, lock};
use sbx_jobs::{JobsService, Settings};
use sbx_protocol::jobs::{Account, Job};

use crate::fakes::{Boot, SimClock, SimDial, SimLauncher, SimListener, SimRandom};

const HUB: &str = "hub";
const TOKEN: &str = "hf_simulated";
const SCHEDULING: Duration = Duration::from_millis(5800);

pub struct World {
    sim: turmoil::Sim<'static>,
    random: Arc<dyn Random>,
    hub: Arc<JobsService>,
    boots: Arc<Mutex<Vec<Arc<Boot>>>>,
    hosts: Vec<Arc<Boot>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut sim = turmoil::Builder::new()
            .rng_seed(seed)
            .epoch(UNIX_EPOCH + Duration::from_secs(1_800_000_000))
            .simulation_duration(Duration::from_secs(7200))
            .tick_duration(Duration::from_millis(10))
            .tcp_capacity(1024)
            .build();
        let random: Arc<dyn Random> = Arc::new(SimRandom::new(seed));
        let boots = Arc::<Mutex<Vec<_>>>::default();
        let settings = Settings {
            account: Account { id: "u1".into(), name: "dev".into(), kind: "user".into() },
            token: Token::new(TOKEN),
            proxy_authority: "jobs.test".into(),
            create_wait: Duration::ZERO,
        };
        let launcher = Arc::new(SimLauncher { scheduling: SCHEDULING, boots: boots.clone() });
        let hub = JobsService::new(settings, launcher, Arc::new(SimClock), random.clone());
        let service = hub.clone();
        sim.host(HUB, move || {
            let service = service.clone();
            async move { match service.serve(&SimListener::bind(80).await?).await {} }
        });
        Self { sim, random, hub, boots, hosts: Vec::new() }
    }

    /// Adds a machine that runs `work` with a client of its own.
    pub fn client<F>(&mut self, name: &str, work: impl FnOnce(Client) -> F + 'static)
    where
        F: Future<Output = turmoil::Result> + 'static,
    {
        let seams = Seams {
            transport: Arc::new(HttpClient::new(Arc::new(SimDial(HUB.into())), usize::MAX)),
            clock: Arc::new(SimClock),
            random: self.random.clone(),
        };
        let client = Client::with_seams("http://hub.test", Token::new(TOKEN), seams);
        self.sim.client(name, async { work(client).await });
    }

    /// Runs until every client is done.
    pub fn run(&mut self) -> turmoil::Result {
        while !self.sim.step()? {
            for ended in self.hosts.extract_if(.., |host| host.has_ended()) {
                self.sim.crash(ended.name.as_str());
            }
            for boot in std::mem::take(&mut *lock(&self.boots)) {
                self.hosts.push(boot.clone());
                let random = self.random.clone();
                self.sim.host(boot.name.clone(), move || boot.clone().serve(random.clone()));
            }
        }
        Ok(())
    }

    pub fn elapsed(&self) -> Duration {
        self.sim.elapsed()
    }

    pub fn jobs(&self) -> Vec<Job> {
        self.hub.jobs()
    }
}
