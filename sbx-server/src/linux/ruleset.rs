//! The Landlock ruleset of a pooled sandbox.

use std::io;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd,
    Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus, Scope,
};

/// The newest ABI whose rights this ruleset was written for.
const NEWEST: u32 = 9;

const READ_ONLY: &[&str] =
    &["/bin", "/etc", "/lib", "/lib32", "/lib64", "/opt", "/proc", "/sbin", "/sys", "/usr"];
/// Often a link into `/run`, which stays closed.
const RESOLVER: &str = "/etc/resolv.conf";
/// One by one: a rule on `/dev` would also open `/dev/shm` and other sandboxes' terminals.
const DEVICES: &[&str] = &["/dev/full", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"];

/// What the ruleset restricts at `abi`, for `/health`.
pub fn features(abi: u32) -> Vec<String> {
    let since = [
        (1, "files"),
        (2, "refer"),
        (3, "truncate"),
        (4, "tcp-bind"),
        (5, "device-ioctl"),
        (6, "abstract-sockets"),
        (6, "signals"),
        (9, "pathname-sockets"),
    ];
    since.iter().filter(|(first, _)| abi >= *first).map(|(_, name)| name.to_string()).collect()
}

pub fn enforce(home: &Path, abi: u32) -> io::Result<()> {
    let abi = ABI::from(abi.min(NEWEST).cast_signed());
    let mut rules = vec![(PathFd::new(home).map_err(io::Error::other)?, AccessFs::from_all(abi))];
    // What the image lacks needs no rule.
    let mut allow = |paths: &[&str], access: BitFlags<AccessFs>| {
        rules.extend(paths.iter().filter_map(|path| Some((PathFd::new(path).ok()?, access))));
    };
    allow(READ_ONLY, AccessFs::from_read(abi));
    allow(&[RESOLVER], AccessFs::ReadFile.into());
    allow(DEVICES, AccessFs::ReadFile | AccessFs::WriteFile);
    match restrict(abi, rules).map_err(io::Error::other)? {
        RulesetStatus::FullyEnforced => Ok(()),
        status => Err(io::Error::other(format!("the ruleset is {status:?}"))),
    }
}

fn restrict(
    abi: ABI,
    rules: Vec<(PathFd, BitFlags<AccessFs>)>,
) -> Result<RulesetStatus, RulesetError> {
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(abi))?;
    if abi >= ABI::V4 {
        // Handled, and granted for no port.
        ruleset = ruleset.handle_access(AccessNet::BindTcp)?;
    }
    if abi >= ABI::V6 {
        ruleset = ruleset.scope(Scope::AbstractUnixSocket | Scope::Signal)?;
    }
    let rules = rules
        .into_iter()
        .map(|(path, access)| Ok::<_, RulesetError>(PathBeneath::new(path, access)));
    Ok(ruleset.create()?.add_rules(rules)?.restrict_self()?.ruleset)
}
