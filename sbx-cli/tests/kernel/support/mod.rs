pub mod cli;
pub mod wire;

use std::time::{Duration, Instant};

pub const SBX: &str = env!("CARGO_BIN_EXE_sbx");

/// Makes a dedicated and a pooled test of each `async fn(Target)`.
macro_rules! in_both_modes {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::support::wire::Target;

            #[tokio::test]
            async fn dedicated() {
                super::$test(Target::dedicated().await).await;
            }

            #[tokio::test]
            async fn pooled() {
                super::$test(Target::pooled().await).await;
            }
        }
    )+};
}

/// Waits for something that must happen. The limit only keeps a failure from hanging.
pub async fn eventually(what: &str, mut happened: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !happened().await {
        assert!(began.elapsed() < Duration::from_secs(30), "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The peak resident memory in a `/proc/<pid>/status`.
pub fn peak_mib(status: &str) -> u64 {
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

/// A web server on port 8080 of the sandbox that runs it.
pub const ECHO_SERVER: &str = include_str!("echo_server.py");
