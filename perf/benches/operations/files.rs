//! Files and directories.

use sbx_perf::Target;
use sbx_perf::work::{MAKE_300_FILES, MIB};
use serde_json::json;

use crate::bench::{Bench, Both};
use crate::commands::{builtin, fed};

pub fn bench(bench: &mut Bench, sandboxes: &Both<Target>) {
    for (size, bytes) in [("4 KiB", 4 << 10), ("64 MiB", 64 * MIB)] {
        let content = vec![b'x'; bytes];
        let write = |sandbox: &Target| drop(sandbox.send("PUT", "/files/write?path=f", &content));
        sandboxes.iter().for_each(write);
        bench.both(&format!("Write {size} over a file"), sandboxes, write);
        bench.both(&format!("Read {size}"), sandboxes, |sandbox| sandbox.get("/files/read?path=f"));
    }
    let range = vec![b'x'; 4 * MIB];
    bench.both("Staged upload of 4 MiB", sandboxes, |sandbox| {
        let upload = sandbox.json("POST", "/files/uploads?path=f", json!({}));
        let route = format!("/files/uploads/{}", upload["id"].as_str().unwrap());
        sandbox.send("PUT", &route, &range);
        sandbox.send("POST", &route, "")
    });
    for sandbox in sandboxes {
        sandbox.sh(MAKE_300_FILES);
        sandbox.sh("mkdir many; cd many; seq 10000 | xargs touch");
    }
    bench.both("Stat", sandboxes, |sandbox| sandbox.get("/files/stat?path=f"));
    bench.both("List 300 files", sandboxes, |sandbox| sandbox.get("/files/list?path=d"));
    bench.both("List 10,000 files", sandboxes, |sandbox| sandbox.get("/files/list?path=many"));
    bench.both("Mkdir and delete", sandboxes, |sandbox| {
        sandbox.send("POST", "/files/mkdir?path=e", "");
        sandbox.send("DELETE", "/files/delete?path=e", "")
    });

    for name in ["Pack", "Measure"] {
        let request = builtin(&name.to_lowercase(), "d").to_string();
        bench.both(&format!("{name} 300 files"), sandboxes, |sandbox| sandbox.exec(&request));
    }
    let (local, mut archive) = (tempfile::tempdir().unwrap(), Vec::new());
    (0..300).for_each(|name| std::fs::write(local.path().join(name.to_string()), "text").unwrap());
    sbx_tree::pack(local.path(), &mut archive, &mut |_| ()).unwrap();
    bench.both("Unpack 300 files and delete", sandboxes, |sandbox| {
        fed(sandbox, builtin("unpack", "u"), &archive);
        sandbox.send("DELETE", "/files/delete?path=u&recursive=1", "")
    });
    bench.both("Watch and kill", sandboxes, |sandbox| {
        sandbox.send("DELETE", &sandbox.spawn(builtin("watch", "d")), "")
    });
}
