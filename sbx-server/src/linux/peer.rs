//! Knowing that the process at the other end of a socket is one of our own, and stays that process.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use rustix::process::Pid;

use super::procfs;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Peer {
    pid: Pid,
    /// In clock ticks since the boot. A later process with this pid has another.
    started: u64,
}

/// Its parent, and when it started.
fn origin(pid: Pid) -> Option<(u64, u64)> {
    let stat = procfs::read(pid, "stat");
    // What comes before is a name that may hold anything.
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').map(|field| field.parse().ok());
    Some((fields.nth(1)??, fields.nth(17)??))
}

impl Peer {
    /// `socket` must have been made by a child of `parent` that has our uid and runs our program.
    /// That child must answer afterwards, which shows that its pid was its own all along.
    pub fn verify(socket: impl AsFd, parent: u32) -> io::Result<Self> {
        let refuse =
            |what| Err(io::Error::other(format!("the supervisor's socket was made by {what}")));
        let credentials = rustix::net::sockopt::socket_peercred(socket)?;
        let (pid, program) = (credentials.pid, |path: &str| {
            std::fs::metadata(path).map(|file| (file.dev(), file.ino()))
        });
        if credentials.uid != rustix::process::geteuid() {
            return refuse("another user");
        }
        if program(&format!("/proc/{}/exe", pid.as_raw_pid()))? != program("/proc/self/exe")? {
            return refuse("another program");
        }
        match origin(pid) {
            Some((its_parent, started)) if its_parent == u64::from(parent) => {
                Ok(Self { pid, started })
            }
            _ => refuse("no child of the zygote"),
        }
    }

    /// None, if it has ended, whoever has its pid now.
    pub fn descendants(self) -> Vec<Pid> {
        let found = procfs::descendants(self.pid);
        if found.is_empty() || origin(self.pid).is_some_and(|(_, started)| started == self.started)
        {
            found
        } else {
            Vec::new()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
    use std::os::unix::process::{CommandExt, parent_id};
    use std::process::Command;

    use super::*;

    #[test]
    fn only_our_own_program_under_the_right_parent_and_uid_passes() {
        let (ours, _) = UnixStream::pair().unwrap();
        let peer = Peer::verify(&ours, parent_id()).unwrap();
        assert!(Peer::verify(&ours, parent_id() + 1).unwrap_err().to_string().contains("no child"));

        let listener =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name("sbx-peer").unwrap()).unwrap();
        let script = "import socket; s = socket.socket(1); s.connect('\\0sbx-peer'); s.recv(1)";
        for (uid, cause) in [(0, "another program"), (65_534, "another user")] {
            let mut stranger =
                Command::new("/usr/bin/python3").args(["-c", script]).uid(uid).spawn().unwrap();
            let (socket, _) = listener.accept().unwrap();
            assert!(
                Peer::verify(&socket, std::process::id()).unwrap_err().to_string().contains(cause)
            );

            // As if our pid had been an earlier supervisor's.
            assert_eq!(peer.descendants(), [Pid::from_child(&stranger)]);
            assert_eq!(Peer { started: peer.started - 1, ..peer }.descendants(), []);
            drop(socket);
            stranger.wait().unwrap();
        }
    }
}
