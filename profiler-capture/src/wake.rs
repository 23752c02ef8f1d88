//! Channels whose receiver waits in `poll`, so that one thread can wait for several of them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

#[derive(Clone)]
pub struct Waker(Arc<EventFd>);

/// Wakes the receiver for each message, and never blocks.
pub struct Sender<T>(mpsc::Sender<T>, Waker);

impl Waker {
    pub fn new() -> nix::Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into()))
    }

    pub fn channel<T>(&self) -> (Sender<T>, mpsc::Receiver<T>) {
        let (sender, receiver) = mpsc::channel();
        (Sender(sender, self.clone()), receiver)
    }

    /// A signal handler may call this.
    pub fn wake(&self) {
        let _ = self.0.write(1);
    }

    /// Returns at once if there was a wake-up since the last call.
    pub fn wait(&self, timeout: Duration) {
        let mut descriptor = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
        let _interrupted = ppoll(&mut descriptor, Some(timeout.into()), None);
        let _not_woken = self.0.read();
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T> Sender<T> {
    /// The message is dropped if the receiver has gone.
    pub fn send(&self, message: T) {
        let _ = self.0.send(message);
        self.1.wake();
    }

    /// The message waits until the receiver wakes for something else.
    pub fn send_without_waking(&self, message: T) {
        let _ = self.0.send(message);
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}
