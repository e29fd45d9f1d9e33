//! Whole processes of `sbx`, on a warm local backend.

use sbx_perf::Local;

use crate::bench::Bench;

pub fn bench(bench: &mut Bench, local: &Local) {
    let pool = local.sbx("pool create -q");
    let flags = [String::new(), format!(" --pool {pool}")];
    bench.both("sbx run -- true", &flags, |flags| local.sbx(&format!("run{flags} -- true")));
    bench.pooled("sbx map -- true, of 100 lines", || {
        local.sh(&format!("seq 100 | sbx map --pool {pool} -- true"))
    });
    let ids = flags.map(|flags| local.sbx(&format!("create -q{flags}")));
    bench.both("sbx exec -- true", &ids, |id| local.sbx(&format!("exec {id} -- true")));
    bench.pooled("sbx ls", || local.sbx("ls"));

    local.sh("head -c 100MB /dev/urandom >large; mkdir tree; cd tree; head -c 30MB ../large | split -a 3 -b 15kB");
    bench.both("100 MB through sbx exec -- cat", &ids, |id| {
        local.sh(&format!("sbx exec {id} -- cat <large >/dev/null"))
    });
    for (name, path, source) in
        [("100 MB", "large", "large"), ("30 MB in 2000 files", "tree", "tree/.")]
    {
        let up = |id: &String| drop(local.sbx(&format!("cp {source} {id}:{path}")));
        ids.iter().for_each(up);
        bench.both(&format!("sbx cp of {name}, up"), &ids, up);
        bench.both(&format!("sbx cp of {name}, down"), &ids, |id| {
            local.sbx(&format!("cp {id}:{source} {path}-back"))
        });
    }
}
