//! Why a file cannot be read.

/// An error in a profile, and its position.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at byte {offset}: {cause}")]
pub struct ReadError {
    /// The byte offset from the start of the file.
    pub offset: usize,
    pub cause: Cause,
}

/// The kinds of error. `part` names a piece of the format, such as "stack section".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    #[error("not {expected} profile: the magic number is {found:#018x}")]
    BadMagic { expected: &'static str, found: u64 },
    #[error("{part} version {found} is not supported, only {supported}")]
    UnsupportedVersion { part: &'static str, found: u64, supported: &'static str },
    #[error("the profile has no MemProf section")]
    NoMemProf,
    #[error("the {part} is cut short: {needed} bytes are needed and {available} are left")]
    Truncated { part: &'static str, needed: u64, available: usize },
    #[error("the {part} has no room for {count} entries")]
    CountTooLarge { part: &'static str, count: u64 },
    #[error("the {part} cannot start at offset {start}")]
    BadOffset { part: &'static str, start: u64 },
    #[error("the {part} has {extra} bytes too many")]
    TrailingBytes { part: &'static str, extra: usize },
    #[error("a build id of {0} bytes is longer than its 32-byte field")]
    BuildIdTooLong(u64),
    #[error("the segments differ from the first profile's, so it is of another address space")]
    SegmentsDiffer,
    #[error("stack id {0:#x} names two different stacks")]
    AmbiguousStack(u64),
    #[error("there is no stack {0:#x}")]
    UnknownStack(u64),
    #[error("there is no frame {0:#x}")]
    UnknownFrame(u64),
    #[error("schema tag {0} is unknown or repeated")]
    BadSchemaTag(u64),
    #[error("the {part} is not a valid hash table: {fault}")]
    BadTable { part: &'static str, fault: &'static str },
    #[error("a jump in the call-stack array does not land on a frame")]
    BadJump,
    #[error("the shared stacks expand to more than {limit} frames, too many for a file this size")]
    TooManyFrames { limit: usize },
}

impl Cause {
    pub(crate) fn at(self, offset: usize) -> ReadError {
        ReadError { offset, cause: self }
    }
}

pub(crate) type Result<T> = std::result::Result<T, ReadError>;
