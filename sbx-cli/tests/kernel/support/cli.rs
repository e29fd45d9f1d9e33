//! A user with `sbx` on their `PATH` and a local backend of their own.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sbx_client::DirectoryStore;
use tempfile::TempDir;

use super::SBX;

pub const NOBODY: u32 = 65_534;

pub struct User {
    home: TempDir,
    uid: u32,
}

#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl User {
    pub fn root() -> Self {
        Self::new(0)
    }

    pub fn new(uid: u32) -> Self {
        let home =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        chown(home.path(), Some(uid), Some(uid)).expect("these tests need root");
        let user = Self { home, uid };
        fs::create_dir(user.path("bin")).unwrap();
        // Not copied by us: a thread that forks meanwhile would hold it open for writing.
        assert!(Command::new("install").arg(SBX).arg(user.path("bin")).status().unwrap().success());
        user
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("/bin/bash");
        command
            .args(["-euo", "pipefail", "-c", script])
            .current_dir(self.home.path())
            .stdin(Stdio::null());
        command.uid(self.uid).gid(self.uid).env_clear().env("HOME", self.home.path());
        command.env("HF_ENDPOINT", "http://127.0.0.1:1");
        command
            .env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", self.path("bin").display()));
        command
    }

    pub fn try_sh(&self, script: &str) -> Finished {
        let output = self.command(script).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Finished {
            code: output.status.code().unwrap(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// The trimmed output of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let finished = self.try_sh(script);
        assert_eq!(finished.code, 0, "{script}\n{}{}", finished.stdout, finished.stderr);
        finished.stdout.trim().to_owned()
    }

    #[track_caller]
    pub fn assert_fails(&self, script: &str, code: i32, cause: &str) {
        let failed = self.try_sh(script);
        assert_eq!(
            (failed.code, failed.stderr.lines().count(), &*failed.stdout),
            (code, 1, ""),
            "{script}: {failed:?}"
        );
        assert!(failed.stderr.contains(cause), "{script}: {failed:?} does not name {cause:?}");
    }

    pub fn backend(&self) -> sbx_client::LocalBackend {
        sbx_client::LocalBackend::at(self.path(".local/state/sbx")).unwrap()
    }

    pub fn client(&self) -> sbx_client::Client {
        self.backend().with_cache(DirectoryStore(self.path("cache"))).start(SBX).unwrap()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let _ = self.command("sbx local stop").output();
    }
}

/// Runs `script` on a machine from which one other host can be reached, as `example.test`.
pub fn online(script: &str) -> String {
    let user = User::root();
    std::fs::write(user.path("network.sh"), include_str!("network.sh")).unwrap();
    std::fs::write(user.path("stray.py"), include_str!("stray_packets.py")).unwrap();
    std::fs::write(user.path("script"), script).unwrap();
    user.sh("unshare --mount --net --pid --fork --mount-proc bash network.sh bash -eu script 2>&1")
}

/// Runs `script` twice: with `$id` a dedicated sandbox, and a pooled one. `$place` makes another
/// like it, and `run` runs a script in its directory `$dir`. Both must print `expected`.
#[track_caller]
pub fn assert_in_both_modes(script: &str, expected: &str) {
    for place in ["", "--pool $(sbx pool create -q)"] {
        assert_eq!(with_a_sandbox(place, script), expected, "{place}");
    }
}

/// The same for one sandbox, of the pool `$pool`.
#[track_caller]
pub fn in_a_pool_of(per_host: u32, script: &str) -> String {
    with_a_sandbox(
        &format!("--pool ${{pool:=$(sbx pool create -q --per-host {per_host})}}"),
        script,
    )
}

#[track_caller]
fn with_a_sandbox(place: &str, script: &str) -> String {
    const PRELUDE: &str = r#"id=$(sbx create -q $place)
        dir=$(sbx exec $id -- sh -c 'echo "$HOME"')
        run() { sbx exec $id -w $dir -- bash -euo pipefail -c "$1"; }
        await() { for _ in $(seq 1500); do eval "$1" && return; sleep 0.02; done; echo "never: $1" >&2; return 1; }
        field() { python3 -c "import json, sys; print(json.load(sys.stdin)$1)"; }
        # Leaves the headers in a file of this name, and sets `url`.
        grant() { sbx grant $id $1 >$1 2>said; url=$(grep -o 'http://.*' said); }
        # The status and the verdict.
        try() { curl -so /dev/null -w '%{http_code} %header{x-sandbox-verdict}\n' -H @$1 "$url$2" "${@:3}" | xargs; }"#;
    let user = User::root();
    std::fs::write(user.path("cutter.py"), include_str!("cutter.py")).unwrap();
    user.sh(&format!("place=\"{place}\"\n{PRELUDE}\n{script}"))
}

/// From here on, `sbx` reaches the backend through a proxy that cuts every connection within
/// `$most` bytes. `cuts` says how often it has.
pub const THROUGH_CUTS: &str = r#"python3 cutter.py $most .local/state/sbx/backend.json >cutter.log 2>&1 &
    cutter=$!; trap 'cp direct.json .local/state/sbx/backend.json; kill $cutter' EXIT
    await '[ -s cutter.log ]'
    cuts() { grep -c cut cutter.log; }"#;
