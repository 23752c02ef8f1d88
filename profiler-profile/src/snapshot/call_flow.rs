//! What the machine code around a call does with a size and with a block.
//!
//! A set of arguments is a mask with one bit for each, from bit 0. A block leaves a function as its
//! result, which is [`RESULT`], or through a pointer in an argument.

/// How many of a function's arguments are followed.
pub const ARGUMENT_COUNT: usize = 6;

/// In a mask, the function's return value.
pub const RESULT: u8 = 1 << ARGUMENT_COUNT;

/// A wrapper has at least this many calling functions, so no count goes higher.
pub const WRAPPER_CALLERS: u32 = 3;

/// The limit on the functions that one call reaches through tail calls.
pub const MAX_ROUTES: usize = 12;

/// The data flow through one call. This is also the stored form, so a tag is never reused.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct CallFlow {
    /// A [`Links`] from each argument of the call to the function's arguments that it comes from.
    #[prost(uint64, tag = "1")]
    pub sizes: u64,
    /// A [`Links`] from each way in which the callee may give a block to the ways in which the
    /// function passes it on.
    #[prost(uint64, tag = "2")]
    pub blocks: u64,
    /// Whether the function reads the call's result. Otherwise the callee may have none.
    #[prost(bool, tag = "3")]
    pub reads_result: bool,
    /// The function's address, which tells a caller's [`Route`] to it.
    #[prost(uint64, tag = "4")]
    pub function: u64,
    /// How many functions of the same module call the function.
    #[prost(uint32, tag = "5")]
    pub callers: u32,
    #[prost(message, repeated, tag = "6")]
    pub routes: Vec<Route>,
    /// If the call is a stack's first: its arguments that hold the size.
    #[prost(uint32, tag = "7")]
    pub allocator_sizes: u32,
    /// If the call is a stack's first: how it gives the block.
    #[prost(uint32, tag = "8")]
    pub allocator_blocks: u32,
    /// For each of the location's first frames: the arguments of the call that make that frame a
    /// wrapper if they hold the size. Inlined code has no arguments of its own to follow.
    #[prost(bytes = "vec", tag = "9")]
    pub inlined_wrappers: Vec<u8>,
    /// Whether the function has no name, and the shape of one that grows a standard container.
    #[prost(bool, tag = "10")]
    pub grows_container: bool,
    /// Only in a worker's answer: it had a debug file but no code, so it knows only `inlined_wrappers`.
    #[prost(bool, tag = "11")]
    pub lacks_code: bool,
}

/// A function that a call leads to, directly or through tail calls, which leave no frames.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Route {
    /// Its address. `None` if it is called through a pointer, or lies in another module.
    #[prost(uint64, optional, tag = "1")]
    pub function: Option<u64>,
    /// A [`Links`] from its arguments to those of the call.
    #[prost(uint64, tag = "2")]
    pub arguments: u64,
    /// The most calling functions that any function on the way has in this module.
    #[prost(uint32, tag = "3")]
    pub callers: u32,
}

/// Gives a mask for each bit of a mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Links(pub [u8; 8]);

impl Links {
    pub const SAME: Self = Self([1, 2, 4, 8, 16, 32, 0, 0]);

    pub fn follow(self, mask: u8) -> u8 {
        (0..8).filter(|bit| mask >> bit & 1 != 0).fold(0, |all, bit| all | self.0[bit])
    }

    /// These links, and then `next`.
    pub fn then(self, next: Self) -> Self {
        Self(self.0.map(|mask| next.follow(mask)))
    }
}

impl From<u64> for Links {
    fn from(stored: u64) -> Self {
        Self(stored.to_le_bytes())
    }
}

impl From<Links> for u64 {
    fn from(links: Links) -> Self {
        Self::from_le_bytes(links.0)
    }
}
