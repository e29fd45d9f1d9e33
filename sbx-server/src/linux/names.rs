//! Resolving the names of a network policy, and pinning them for commands that have no DNS.

use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use sbx_io::{Doing, lock};

const HOSTS: &str = "/etc/hosts";

/// A name keeps its first addresses, so that the sandboxes of a host, which share one file, agree.
/// This blocks.
pub fn pin(name: &str, is_in_a_job: bool) -> io::Result<Vec<IpAddr>> {
    static WRITING: Mutex<()> = Mutex::new(());
    if let found @ [_, ..] = &pinned(name)[..] {
        return Ok(found.into());
    }
    if !is_in_a_job {
        return Err(io::Error::other(format!("not in {HOSTS}, which is changed only in a job")));
    }
    let found = look_up(name)?;
    let _turn = lock(&WRITING);
    if pinned(name).is_empty() {
        let lines: String = found.iter().map(|address| format!("\n{address} {name}")).collect();
        let mut hosts = File::options().append(true).create(true).open(HOSTS).doing(HOSTS)?;
        hosts.write_all((lines + "\n").as_bytes()).doing(HOSTS)?;
    }
    Ok(pinned(name))
}

fn pinned(name: &str) -> Vec<IpAddr> {
    let hosts = std::fs::read(HOSTS).unwrap_or_default();
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_ascii_whitespace();
        words.next()?.parse().ok().filter(|_| words.any(|word| word.eq_ignore_ascii_case(name)))
    };
    String::from_utf8_lossy(&hosts).lines().filter_map(address).collect()
}

/// With the image's own resolver. A static glibc cannot be trusted with the image's NSS modules.
fn look_up(name: &str) -> io::Result<Vec<IpAddr>> {
    let mut getent = Command::new("/usr/bin/getent");
    getent.args(["ahosts", name]).env_clear().stdin(Stdio::null()).stdout(Stdio::piped());
    // Our children are reaped for us.
    let output = getent.spawn().doing("looking it up with getent")?.stdout.map(io::read_to_string);
    let mut found = Vec::new();
    for line in output.transpose()?.unwrap_or_default().lines() {
        let address = line.split_ascii_whitespace().next().and_then(|word| word.parse().ok());
        found.extend(address.filter(|address| !found.contains(address)));
    }
    if found.is_empty() { Err(io::Error::other("it does not resolve")) } else { Ok(found) }
}
