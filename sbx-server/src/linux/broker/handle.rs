//! The broker's own descriptor of a sandbox's socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::sockopt;

use super::Broker;
use crate::blocking::in_background;

/// It has its descriptor until it is dropped.
pub struct Handle(Vec<OwnedFd>, Arc<Broker>);

impl Handle {
    pub fn new(fd: OwnedFd, broker: Arc<Broker>) -> Self {
        broker.sockets.fetch_add(1, Relaxed);
        Self(vec![fd], broker)
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0[0].as_fd()
    }
}

/// With `SO_LINGER`, the last close of a socket waits for as long as the sandbox likes.
impl Drop for Handle {
    fn drop(&mut self) {
        if sockopt::socket_linger(&*self).is_ok_and(|wait| wait.is_some_and(|wait| !wait.is_zero()))
        {
            let _ = sockopt::set_socket_linger(&*self, None);
        }
        // It may be set again at the last moment.
        let (fd, broker) = (std::mem::take(&mut self.0), self.1.clone());
        let close = move || {
            drop(fd);
            broker.sockets.fetch_sub(1, Relaxed);
        };
        if in_background(Box::new(close)).is_err() {
            self.1.sockets.fetch_sub(1, Relaxed);
        }
    }
}
