//! Calls that may block, and the one thread that runs everything else.
//!
//! Handing a call to another thread and back costs more than most file calls do. So the runtime's
//! thread makes the call itself, having let go of the runtime. Should the call take long, a timer
//! fires and a new thread takes the runtime over.

use std::any::Any;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use rustix::fd::OwnedFd;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use sbx_io::lock;
use tokio::runtime::Runtime;
use tokio::sync::{Notify, oneshot};

/// The longest that one call keeps everything else waiting.
const STALL: Duration = Duration::from_millis(2);

/// All calls have one type, as tokio's code for a task is repeated for each type.
type Call = Box<dyn FnOnce() -> Box<dyn Any + Send> + Send>;
type Outcome = oneshot::Sender<Box<dyn Any + Send>>;

/// Whether [`run`] runs the runtime.
static IS_RUN: AtomicBool = AtomicBool::new(false);
/// Calls of [`in_place`]. While there is one, others get threads, so that stalls do not add up.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
static NEXT: Mutex<Option<(Call, Outcome)>> = Mutex::new(None);
static HAS_NEXT: Notify = Notify::const_new();

pub async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    typed(make(Box::new(|| Box::new(work())), false).await)
}

/// For something whose `Drop` may block, and that nobody waits for.
pub fn drop_on_thread(value: impl Send + 'static) {
    let call: Call = Box::new(|| {
        drop(value);
        Box::new(())
    });
    tokio::task::spawn_blocking(call);
}

/// For a call that is likely to be quick.
pub async fn in_place<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (is_alone, counted) = (UNDER_WAY.fetch_add(1, SeqCst) == 0, Counted);
    let call: Call = Box::new(move || Box::new((work(), counted).0));
    typed(make(call, is_alone && IS_RUN.load(SeqCst)).await)
}

/// A thread of its own, for work that a sandbox can make wait: it must not take one from a pool.
pub fn in_background(work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    start_thread(256 << 10, work)
}

fn start_thread(stack_bytes: usize, work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    std::thread::Builder::new().stack_size(stack_bytes).spawn(work).map(drop)
}

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        UNDER_WAY.fetch_sub(1, SeqCst);
    }
}

fn typed<T: 'static>(outcome: Option<Box<dyn Any + Send>>) -> io::Result<T> {
    *outcome.and_then(|any| any.downcast().ok()).ok_or(io::ErrorKind::Interrupted)?
}

async fn make(call: Call, is_in_place: bool) -> Option<Box<dyn Any + Send>> {
    if !is_in_place {
        return tokio::task::spawn_blocking(call).await.ok();
    }
    let (outcome, answer) = oneshot::channel();
    *lock(&NEXT) = Some((call, outcome));
    HAS_NEXT.notify_one();
    answer.await.ok()
}

struct Relay {
    runtime: Runtime,
    timer: OwnedFd,
    /// The number of the thread that has let go of the runtime for a call, or 0.
    away: AtomicU64,
    is_finished: AtomicBool,
}

impl Relay {
    fn arm(&self) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: STALL.subsec_nanos().into() };
        let once = Itimerspec { it_value, it_interval: Timespec::default() };
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    /// Until another thread has taken over.
    fn drive(&self, number: u64) {
        let (_context, mut armed) = (self.runtime.enter(), None::<Instant>);
        while !self.is_finished.load(SeqCst) {
            self.runtime.block_on(HAS_NEXT.notified());
            let Some((call, outcome)) = lock(&NEXT).take() else { continue };
            self.away.store(number, SeqCst);
            // Read after the store, so that the timer cannot have fired unseen.
            if armed.is_none_or(|armed| armed.elapsed() > STALL / 2) {
                armed = Some(Instant::now());
                self.arm();
            }
            let _ = outcome.send(call());
            if self.away.compare_exchange(number, 0, SeqCst, SeqCst).is_err() {
                return;
            }
        }
    }
}

/// Wakes [`run`], also after a panic.
struct Finish(Arc<Relay>);

impl Drop for Finish {
    fn drop(&mut self) {
        self.0.is_finished.store(true, SeqCst);
        self.0.arm();
    }
}

/// Runs `main`, once in a process, which is then to exit: a call that hangs is not waited for.
pub fn run(main: BoxFuture<'static, io::Result<()>>) -> io::Result<()> {
    let relay = Arc::new(Relay {
        // One thread: handing a request to another costs more than anything we do for it.
        runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
        away: AtomicU64::new(0),
        is_finished: AtomicBool::new(false),
    });
    let (finish, (done, mut outcome)) = (Finish(relay.clone()), oneshot::channel());
    let task = async { (done.send(main.await), finish).0.unwrap_or(()) };
    relay.runtime.spawn(Box::pin(task) as BoxFuture<'static, ()>);
    IS_RUN.store(true, SeqCst);
    for number in 1.. {
        let start = || {
            let relay = relay.clone();
            start_thread(8 << 20, Box::new(move || relay.drive(number)))
        };
        while let Err(error) = start() {
            if number == 1 {
                return Err(error);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        while relay.away.swap(0, SeqCst) == 0 {
            if relay.is_finished.load(SeqCst) {
                return outcome.try_recv().map_err(io::Error::other)?;
            }
            rustix::io::retry_on_intr(|| rustix::io::read(&relay.timer, &mut [0; 8]))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_call_that_blocks_holds_up_neither_tasks_nor_calls_nor_the_end() {
        let here = || io::Result::Ok(std::thread::current().id());
        let main = async move {
            for _ in 0..3 {
                let ((release, released), (tell, told)) = (mpsc::channel(), oneshot::channel());
                let blocked = tokio::spawn(in_place(move || {
                    tell.send(here()?).unwrap();
                    released.recv_timeout(Duration::from_secs(60)).map_err(io::Error::other)
                }));
                let caller = told.await.unwrap();
                assert_ne!(here()?, caller);
                in_place(move || release.send(()).map_err(io::Error::other)).await?;
                blocked.await??;
            }
            let (sender, never) = mpsc::channel::<()>();
            std::mem::forget(sender);
            tokio::spawn(in_place(move || never.recv().map_err(io::Error::other)));
            tokio::time::sleep(Duration::from_millis(10)).await;
            Err(io::Error::other("the end"))
        };
        assert_eq!(run(Box::pin(main)).unwrap_err().to_string(), "the end");
    }
}
