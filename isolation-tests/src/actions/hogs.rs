//! Using too much, up to a bound of its own. Each prints a dot for every MiB or process that it gets.

use std::fs::File;
use std::io::{self, Write};
use std::time::Instant;

use rustix::fs::{FallocateFlags, MemfdFlags};
use serde::{Deserialize, Serialize};

use super::{LIFETIME, sys};

const MIB: usize = 1024 * 1024;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Hog {
    Memory,
    SmallProcesses,
    Memfd,
    Files,
    UnlinkedFiles,
    Fallocate,
    ForkBomb,
    Flood,
}

impl Hog {
    /// MiB, or processes.
    pub const BOUND: usize = 512;
}

fn dot() -> io::Result<()> {
    Ok(rustix::io::write(rustix::stdio::stdout(), b".").map(drop)?)
}

fn fill(mut file: File, mib: usize) -> io::Result<File> {
    let block = vec![1; MIB];
    (0..mib).try_for_each(|_| file.write_all(&block).and_then(|()| dot()))?;
    Ok(file)
}

fn take_memory(mib: usize) -> io::Result<()> {
    (0..mib).try_for_each(|_| {
        std::hint::black_box(vec![1u8; MIB].leak());
        dot()
    })
}

pub fn be(hog: Hog) -> io::Result<()> {
    let (began, mut kept) = (Instant::now(), Vec::new());
    let pieces = 0..Hog::BOUND / 4;
    match hog {
        Hog::Memory => take_memory(Hog::BOUND)?,
        Hog::SmallProcesses => {
            for _ in pieces {
                if sys::fork()? {
                    take_memory(4)?;
                    break;
                }
            }
        }
        Hog::Memfd => kept
            .push(fill(rustix::fs::memfd_create("hog", MemfdFlags::empty())?.into(), Hog::BOUND)?),
        Hog::Files => pieces
            .into_iter()
            .try_for_each(|n| fill(File::create(format!("hog{n}"))?, 4).map(drop))?,
        Hog::UnlinkedFiles => {
            for _ in pieces {
                kept.push(fill(tempfile::tempfile_in(".")?, 4)?);
            }
        }
        Hog::Fallocate => {
            for n in 0..Hog::BOUND {
                rustix::fs::fallocate(
                    File::create(format!("hog{n}"))?,
                    FallocateFlags::empty(),
                    0,
                    MIB as u64,
                )?;
                dot()?;
            }
        }
        Hog::ForkBomb => {
            let mut doublings = Hog::BOUND.ilog2();
            while began.elapsed() < LIFETIME {
                if doublings > 0
                    && let Ok(is_child) = sys::fork()
                {
                    doublings -= 1;
                    (!is_child).then(dot).transpose()?;
                }
            }
        }
        Hog::Flood => {
            while began.elapsed() < LIFETIME {
                io::stdout().write_all(&[b'y'; 65_536])?;
            }
        }
    }
    std::thread::sleep(LIFETIME.saturating_sub(began.elapsed()));
    Ok(())
}
