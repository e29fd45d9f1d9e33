//! Bugs that prove that checkers and probes can fail. `just sim-bugs` and `just isolation-layers`
//! turn them on one at a time.

/// Whether the bug of this name is on. Without `--cfg sbx_planted_bugs` none exists.
#[cfg(not(sbx_planted_bugs))]
#[inline(always)]
pub const fn planted(_bug: &str) -> bool {
    false
}

#[cfg(sbx_planted_bugs)]
pub fn planted(bug: &str) -> bool {
    static ON: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| planted_variable().map(|(_, bugs)| bugs).unwrap_or_default());
    ON.split(',').any(|on| on == bug)
}

/// What turns the same bugs on in a child.
pub fn planted_variable() -> Option<(&'static str, String)> {
    let name = cfg!(sbx_planted_bugs).then_some("SBX_PLANTED_BUG")?;
    Some((name, std::env::var(name).ok()?))
}
