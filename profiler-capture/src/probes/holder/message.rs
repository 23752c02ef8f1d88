//! What memprofd and the holder send each other: two words, with descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

/// The first word of a request is one of these, and the second is a key.
pub mod request {
    /// Keep the message's descriptors under the key.
    pub const HOLD: u64 = 1;
    /// Send copies of them to the socket in the message, and close that.
    pub const LEND: u64 = 2;
    /// The same, but close them before the socket.
    pub const RETURN: u64 = 3;
    /// Close them.
    pub const CLOSE: u64 = 4;
}

/// The kernel's `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;

type Space = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
const SPACE: Space = [MaybeUninit::uninit(); _];

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Sends as many messages as the descriptors need, and at least one. It allocates nothing.
pub fn send(socket: impl AsFd, words: [u64; 2], mut descriptors: &[BorrowedFd]) -> io::Result<()> {
    loop {
        let some = descriptors.split_off(..descriptors.len().min(MAX_DESCRIPTORS));
        let mut space = SPACE;
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(some.unwrap_or_default()));
        let bytes = [IoSlice::new(bytemuck::bytes_of(&words))];
        retry_on_intr(|| sendmsg(&socket, &bytes, &mut control, SendFlags::NOSIGNAL))?;
        if descriptors.is_empty() {
            return Ok(());
        }
    }
}

/// Gives `None` once the other end has closed.
pub fn receive(socket: impl AsFd) -> Option<([u64; 2], Vec<OwnedFd>)> {
    let (mut words, mut space) = ([0u64; 2], SPACE);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut words))];
    let received =
        retry_on_intr(|| recvmsg(&socket, &mut bytes, &mut control, RecvFlags::CMSG_CLOEXEC));
    received.ok().filter(|it| it.bytes > 0)?;
    let descriptors = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Some((words, descriptors.flatten().collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_descriptors_than_one_message_takes_all_arrive() {
        let (ours, theirs) = pair().unwrap();
        send(&ours, [1, 2], &[ours.as_fd(); 300]).unwrap();
        send(&ours, [3, 4], &[]).unwrap();
        let received = [(); 3].map(|()| receive(&theirs).map(|(words, all)| (words, all.len())));
        assert_eq!(received, [Some(([1, 2], 253)), Some(([1, 2], 47)), Some(([3, 4], 0))]);
    }
}
