//! A user of the shipped `sbx`, with a local backend of their own.

use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::server::scratch;
use crate::shipped;

pub struct Local(TempDir);

impl Local {
    /// Each of `variables` is for the backend.
    pub fn start(variables: &[(&str, &str)]) -> Self {
        let local = Self(scratch());
        let mut first = local.command(shipped("sbx"), &["local", "env"]);
        assert!(first.envs(variables.iter().copied()).output().unwrap().status.success());
        local
    }

    /// Also their working directory, and `SBX_HOME`.
    pub fn home(&self) -> &Path {
        self.0.path()
    }

    fn command(&self, program: impl AsRef<Path>, args: &[&str]) -> Command {
        let mut command = Command::new(program.as_ref());
        command.args(args).current_dir(self.home()).stdin(Stdio::null()).env_clear();
        command.envs([("HOME", self.home()), ("SBX_HOME", self.home())]);
        command.env("PATH", format!("{}:/usr/bin:/bin", shipped("").display()));
        command.env("HF_ENDPOINT", "http://127.0.0.1:1");
        command
    }

    /// It must succeed. Returns what it printed.
    fn run(mut command: Command) -> String {
        let output = command.output().unwrap();
        assert!(
            output.status.success(),
            "{command:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    /// `line` is split at its spaces.
    pub fn sbx(&self, line: &str) -> String {
        Self::run(self.command(shipped("sbx"), &line.split(' ').collect::<Vec<_>>()))
    }

    pub fn sh(&self, script: &str) -> String {
        Self::run(self.command("/bin/bash", &["-euo", "pipefail", "-c", script]))
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        let _ = self.command(shipped("sbx"), &["local", "stop"]).output();
    }
}
