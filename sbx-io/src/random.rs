use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

/// The source of ids, tokens and jitter.
pub trait Random: Send + Sync {
    fn fill(&self, bytes: &mut [u8]);
}

impl dyn Random {
    pub fn bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.fill(&mut bytes);
        bytes
    }
}

pub struct SystemRandom;

impl Random for SystemRandom {
    // The system call itself: with static glibc, libraries fall back to `/dev`, which a job may lack.
    fn fill(&self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let filled = retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()));
            #[expect(clippy::expect_used, reason = "no token may be minted without randomness")]
            let filled = filled.expect("the kernel supplies random bytes");
            bytes = &mut bytes[filled..];
        }
    }
}
