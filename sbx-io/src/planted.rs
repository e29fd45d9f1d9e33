//! Bugs that prove the simulator's checkers can fail. `just sim-bugs` turns them on one at a time.

/// Whether the bug of this name is on. Without `--cfg sbx_planted_bugs` none exists.
#[cfg(not(sbx_planted_bugs))]
#[inline(always)]
pub const fn planted(_bug: &str) -> bool {
    false
}

#[cfg(sbx_planted_bugs)]
pub fn planted(bug: &str) -> bool {
    static ON: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| std::env::var("SBX_PLANTED_BUG").unwrap_or_default());
    *ON == bug
}
