//! A job's throwaway root: memory, with the machine's system directories showing through.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_remount,
};
use sbx_io::Doing;

use super::keeper::Plan;
use super::network::Resolver;

/// Any directory that exists would do: only the job's own mount namespace sees it covered.
const STAGE: &str = "/tmp";
const ROOT: &str = "/tmp/root";

const SYSTEM: &[&str] = &["/bin", "/etc", "/lib", "/lib32", "/lib64", "/opt", "/sbin", "/usr"];
/// The machine's directories belong to a uid that the job lacks. These become the job's own.
const WRITABLE: &[&str] = &[
    "/usr/local/bin",
    "/usr/local/etc",
    "/usr/local/include",
    "/usr/local/lib",
    "/usr/local/sbin",
    "/usr/local/share",
];
const EMPTY: &[(&str, u32)] = &[
    ("/dev", 0o755),
    ("/dev/pts", 0o755),
    ("/dev/shm", 0o1777),
    ("/etc", 0o755),
    ("/home", 0o755),
    ("/proc", 0o755),
    ("/root", 0o700),
    ("/run", 0o755),
    ("/sys", 0o755),
    ("/tmp", 0o1777),
    ("/var", 0o755),
    ("/var/tmp", 0o1777),
];
const DEVICES: &[&str] =
    &["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];
const LINKS: &[(&str, &str)] = &[
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/var/run", "/run"),
];
/// The job has its own instead of the machine's, or none.
const OWN_ETC: &[&str] = &[
    ".pwd.lock",
    "group",
    "group-",
    "gshadow",
    "gshadow-",
    "hostname",
    "hosts",
    "machine-id",
    "passwd",
    "passwd-",
    "resolv.conf",
    "shadow",
    "shadow-",
    "subgid",
    "subgid-",
    "subuid",
    "subuid-",
];

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

fn inside(path: impl AsRef<Path>) -> PathBuf {
    Path::new(ROOT).join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

fn mount_new(kind: &str, at: &Path, flags: MountFlags, options: &CStr) -> io::Result<()> {
    mount(kind, at, kind, flags, options).doing(format_args!("mounting {kind} on {}", at.display()))
}

pub fn enter(plan: &Plan, resolver: &Resolver) -> io::Result<()> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).doing("making mounts private (see `sbx doctor`)")?;
    mount_new("tmpfs", Path::new(STAGE), INERT, c"mode=755")?;
    fs::create_dir(ROOT)?;
    mount_bind(ROOT, ROOT)?;
    for (dir, mode) in EMPTY {
        fs::create_dir(inside(dir))?;
        fs::set_permissions(inside(dir), Permissions::from_mode(*mode))?;
    }

    let layers = Layers::default();
    for dir in SYSTEM {
        layers.graft(Path::new(dir)).doing(dir)?;
    }
    for dir in &plan.hidden {
        if SYSTEM.iter().any(|system| dir.starts_with(system)) && inside(dir).is_dir() {
            mount_new("tmpfs", &inside(dir), INERT, c"mode=755")?;
        }
    }
    write_etc(plan, resolver).doing("writing /etc")?;
    mount_kernel_files()?;

    rustix::process::chdir(ROOT)?;
    // This stacks the old root on the new one, where it can be taken off.
    rustix::process::pivot_root(".", ".").doing("changing the root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH).doing("dropping the machine's root")?;
    Ok(rustix::process::chdir("/")?)
}

#[derive(Default)]
struct Layers(Cell<u32>);

impl Layers {
    /// Shows the machine's `path` at the same place in the job. Sockets and devices never show.
    fn graft(&self, path: &Path) -> io::Result<()> {
        let Ok(found) = path.symlink_metadata() else { return Ok(()) };
        let target = inside(path);
        if found.is_symlink() {
            symlink(fs::read_link(path)?, target)
        } else if found.is_file() {
            File::create(&target)?;
            bind_read_only(path, &target)
        } else if found.is_dir() {
            fs::create_dir_all(&target)?;
            if self.overlay(path, &target).is_ok() {
                return Ok(());
            }
            // A directory with mounts below it, as /etc in a container, cannot be a lower layer.
            let is_own =
                |entry: &Path| OWN_ETC.iter().any(|name| entry == Path::new("/etc").join(name));
            let entries =
                fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
            entries.filter(|entry| !is_own(entry)).try_for_each(|entry| self.graft(&entry))
        } else {
            Ok(())
        }
    }

    fn overlay(&self, lower: &Path, target: &Path) -> io::Result<()> {
        let layer = self.0.replace(self.0.get() + 1);
        let (upper, work) = (format!("{STAGE}/upper{layer}"), format!("{STAGE}/work{layer}"));
        fs::create_dir(&upper)?;
        fs::create_dir(&work)?;
        for dir in WRITABLE.iter().filter_map(|dir| Path::new(dir).strip_prefix(lower).ok()) {
            if lower.join(dir).symlink_metadata().is_ok_and(|found| found.is_dir()) {
                fs::create_dir_all(Path::new(&upper).join(dir))?;
            }
        }
        if lower == Path::new("/etc") {
            OWN_ETC.iter().try_for_each(|name| fs::write(Path::new(&upper).join(name), ""))?;
        }
        // As ".", so that no name has to survive the syntax of mount options.
        rustix::process::chdir(lower)?;
        let options =
            CString::new(format!("lowerdir=.,upperdir={upper},workdir={work},userxattr"))?;
        mount_new("overlay", target, INERT, &options)
    }
}

fn bind_read_only(source: &Path, target: &Path) -> io::Result<()> {
    mount_bind(source, target)?;
    // A user namespace may add restrictions to a mount, but must repeat those that it has.
    let has_noexec = rustix::fs::statvfs(target)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    let kept = if has_noexec { MountFlags::NOEXEC } else { MountFlags::empty() };
    Ok(mount_remount(target, MountFlags::BIND | MountFlags::RDONLY | INERT | kept, "")?)
}

fn write_etc(plan: &Plan, resolver: &Resolver) -> io::Result<()> {
    let write = |name: &str, text: &str| fs::write(inside("/etc").join(name), text);
    write(
        "passwd",
        "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    )?;
    write("group", "root:x:0:\nnogroup:x:65534:\n")?;
    write("hostname", &format!("{}\n", plan.id))?;
    write("hosts", &format!("127.0.0.1 localhost {}\n::1 localhost\n", plan.id))?;
    write("resolv.conf", resolver.conf())
}

fn mount_kernel_files() -> io::Result<()> {
    for device in DEVICES.iter().filter(|device| Path::new(device).exists()) {
        File::create(inside(device))?;
        mount_bind(*device, inside(device)).doing(device)?;
    }
    LINKS.iter().try_for_each(|(link, target)| symlink(target, inside(link)))?;
    let no_programs = MountFlags::NOSUID | MountFlags::NOEXEC;
    mount_new("devpts", &inside("/dev/pts"), no_programs, c"newinstance,ptmxmode=666,mode=600")?;
    mount_new("proc", &inside("/proc"), no_programs | INERT, c"")?;
    bind_read_only(&inside("/proc/sys"), &inside("/proc/sys")).doing("/proc/sys")?;
    // Programs count CPUs there, but manage without. A container may not allow it.
    let _ = mount_new("sysfs", &inside("/sys"), no_programs | INERT | MountFlags::RDONLY, c"");
    Ok(())
}
