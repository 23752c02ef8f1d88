//! Asks the recorder for a ring. No descriptor stays open.

use crate::clock;
use crate::sandbox::{inherited_filters, number};
use crate::shared::ring::PATIENCE_NS;
use crate::sys::{self, Descriptor};

const AF_UNIX: u16 = 1;
const SOCK_STREAM: usize = 1;
const NONBLOCK: usize = 0o4000;
const CLOEXEC: usize = 0o2000000;
const MSG_CMSG_CLOEXEC: usize = 0x4000_0000;
const POLLIN: i16 = 1;
const POLL_NS: u64 = 20_000_000;

/// `struct sockaddr_un`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Address {
    family: u16,
    path: [u8; 108],
}

impl Address {
    pub const NONE: Self = Self { family: 0, path: [0; 108] };

    /// Gives `None` if the process has a seccomp filter that the recorder lacks. That filter might
    /// kill it for the calls that follow.
    pub fn parse(variable: &[u8]) -> Option<Self> {
        let mut parts = variable.splitn(2, |&byte| byte == b':');
        let (filters, path) = (parts.next()?, parts.next()?);
        let mut address = Self { family: AF_UNIX, ..Self::NONE };
        address.path.iter_mut().zip(path).take(107).for_each(|(place, byte)| *place = *byte);
        inherited_filters().is_none_or(|own| own <= number(filters)).then_some(address)
    }

    /// A process that only connects is known to the recorder as one that could not take its ring.
    pub fn connect(&self) -> Option<Descriptor> {
        // SAFETY: the address is valid, and the new descriptor has no other owner.
        unsafe {
            let kind = SOCK_STREAM | NONBLOCK | CLOEXEC;
            let socket = Descriptor(sys::call(sys::SOCKET, [AF_UNIX.into(), kind, 0])?);
            sys::call(sys::CONNECT, [socket.0, &raw const *self as usize, size_of::<Self>()])
                .map(|_| socket)
        }
    }

    /// Returns the address and the size of the ring's memory. If the recorder is slow, the signals
    /// outside `mask` are let in meanwhile. A handler may then fork, which `is_wanted` must tell.
    pub fn ask_for_ring(&self, mask: u64, is_wanted: impl Fn() -> bool) -> Option<(usize, usize)> {
        let socket = self.connect()?;
        let mut blocked = sys::ALL_SIGNALS;
        while !has_answer(&socket, blocked) {
            (is_wanted() && self.has_live_recorder()).then_some(())?;
            blocked = mask;
        }
        let (memory, bytes) = receive(&socket)?;
        Some((sys::map_shared(memory.0, bytes)?, bytes))
    }

    /// The recorder keeps touching its socket. One that has stalled thus delays only the processes
    /// that start in the next second.
    fn has_live_recorder(&self) -> bool {
        let mut status = [[0u64; 2]; 10];
        // The offset puts the time of the last change, at byte 88 of `struct stat`, into one entry.
        let place = &raw mut status as usize + 8;
        // SAFETY: the path ends with a 0, and there is room for the 144 bytes.
        let is_there = unsafe { sys::call(sys::STAT, [self.path.as_ptr() as usize, place]) };
        is_there.is_some()
            && clock::ns(clock::REALTIME_COARSE).abs_diff(sys::ns_of(status[6])) < PATIENCE_NS
    }
}

/// `struct pollfd`.
#[repr(C)]
struct Poll {
    descriptor: i32,
    events: i16,
    results: i16,
}

/// Waits briefly. No signal handler has run if it returns `true`.
fn has_answer(socket: &Descriptor, blocked: u64) -> bool {
    let mut request = Poll { descriptor: socket.0 as i32, events: POLLIN, results: 0 };
    let mut timeout = [0, POLL_NS];
    let arguments =
        [&raw mut request as usize, 1, &raw mut timeout as usize, &raw const blocked as usize, 8];
    // SAFETY: it is given one valid entry, a time and a mask.
    unsafe { sys::call(sys::PPOLL, arguments) == Some(1) }
}

/// The message is the size of the ring's memory, and comes with its descriptor.
fn receive(socket: &Descriptor) -> Option<(Descriptor, usize)> {
    /// The level and the type of a control message with descriptors, and its length for one.
    const RIGHTS: usize = 1 | 1 << 32;
    const RIGHTS_BYTES: usize = 20;
    let (mut bytes, mut control) = (0usize, [0usize; 3]);
    let vector = [&raw mut bytes as usize, size_of::<usize>()];
    let mut message = [0, 0, &raw const vector as usize, 1, &raw mut control as usize, 24, 0];
    // SAFETY: this is a `struct msghdr`, whose buffers are valid.
    unsafe { sys::call(sys::RECVMSG, [socket.0, &raw mut message as usize, MSG_CMSG_CLOEXEC]) }?;
    let [RIGHTS_BYTES, RIGHTS, descriptor] = control else { return None };
    Some((Descriptor(descriptor as u32 as usize), bytes))
}
