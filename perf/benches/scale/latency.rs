//! 1000 sandboxes created, run and killed, with 100 ms added to each request in the Jobs proxy.
//! The hosts are up before, and the pool's end is not timed.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sbx_client::{Command, DirectoryStore, Error, LocalBackend, MemberOptions, SandboxPool};
use sbx_perf::{Local, in_turns, show, time};

const SANDBOXES: usize = 1000;
const AT_ONCE: usize = 256;
const STOCK: &str = concat!(
    r#"eval "$(sbx local env)"; ""#,
    env!("CARGO_MANIFEST_DIR"),
    r#"/../target/tools/bin/python" -B ""#,
    env!("CARGO_MANIFEST_DIR"),
    r#"/benches/scale/stock_client.py""#
);

async fn lifecycle(pool: &SandboxPool) -> Result<(), Error> {
    let sandbox = pool.sandbox(MemberOptions::default()).await?;
    assert!(sandbox.run(Command::new(["true"])).await?.exit.success());
    sandbox.kill().await
}

pub fn against_the_stock_client() {
    let local = Local::start(&[("SBX_LOCAL_PROXY_DELAY", "100ms")]);
    let name = local.sbx("pool create -q --warm 6");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let library = || {
        let backend = LocalBackend::at(local.home()).unwrap();
        let backend = backend.with_cache(DirectoryStore(local.home().join("cache")));
        runtime.block_on(async {
            let pool =
                SandboxPool::connect(&backend.connect()?.unwrap(), &name.parse().unwrap()).await?;
            let all = stream::iter(0..SANDBOXES).map(|_| lifecycle(&pool));
            all.buffer_unordered(AT_ONCE).try_collect::<()>().await
        })
    };
    let map = format!("seq {SANDBOXES} | sbx map --pool {name} -j {AT_ONCE} -- true");
    let over_tls = format!(r#"eval "$(sbx local env)"; export SBX_BACKEND=hf; {map}"#);
    let stock =
        || Duration::from_secs_f64(local.sh(&format!("{STOCK} {SANDBOXES}")).parse().unwrap());
    let times = in_turns(
        3,
        1,
        &mut [
            Box::new(stock),
            Box::new(|| time(|| library().unwrap())),
            Box::new(|| time(|| local.sh(&map))),
            Box::new(|| time(|| local.sh(&over_tls))),
        ],
    );
    let names = [
        "the stock client, 64 threads",
        "the library",
        "sbx map",
        "sbx map over TLS, as the stock client goes",
    ];
    for (name, ours) in names.iter().zip(&times) {
        println!("  {name}: {}, {:.1}x", show(ours.median()), times[0].against(ours));
    }
}
