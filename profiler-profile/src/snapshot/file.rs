//! The snapshot file: a header with a version and a checksum, then a sequence of records.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use prost::Message;

use super::records::{self, Record};
use super::{Context, Snapshot};
use crate::history;

/// The file name extension of a snapshot.
pub const EXTENSION: &str = "snapshot";
/// Raised only for a change that an older reader would misread. Readers skip unknown fields and
/// records, and read unknown causes and kinds as "unknown".
const FORMAT_VERSION: u32 = 1;

pub const MAGIC: &[u8; 8] = b"MEMPROFD";

/// The limit on the memory for one process's frames. Each frame has its own copy of its names.
pub const MAX_NAME_BYTES: usize = 256 << 20;

/// A file stores each name once, so a small file could expand without bound. Its frames may take
/// this multiple of its size, plus twice [`MAX_NAME_BYTES`].
const MAX_NAME_BYTES_PER_FILE_BYTE: usize = 256;

const WRITE_CHUNK: usize = 64 << 10;

/// Why a file cannot be read as a snapshot.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("not a memprofd snapshot")]
    NotASnapshot,
    #[error(
        "the snapshot has format version {0}, and this memprofd reads up to version \
         {FORMAT_VERSION}: upgrade memprofd"
    )]
    NewerVersion(u32),
    #[error("the snapshot is damaged: {0}")]
    Damaged(String),
}

impl ReadError {
    pub(super) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }
}

impl Snapshot {
    /// Streams the snapshot to `out`, and seeks back to fill in the checksum.
    pub fn write_to(&self, mut out: impl Write + Seek) -> io::Result<()> {
        out.write_all(MAGIC)?;
        out.write_all(&FORMAT_VERSION.to_le_bytes())?;
        let checksum_at = out.stream_position()?;
        out.write_all(&[0; blake3::OUT_LEN])?;

        let mut hasher = blake3::Hasher::new();
        let mut chunk = Vec::new();
        let mut records = records::encode(self).peekable();
        while let Some(record) = records.next() {
            record.encode_length_delimited(&mut chunk)?;
            if chunk.len() >= WRITE_CHUNK || records.peek().is_none() {
                hasher.update(&chunk);
                out.write_all(&chunk)?;
                chunk.clear();
            }
        }
        out.seek(SeekFrom::Start(checksum_at))?;
        out.write_all(hasher.finalize().as_bytes())
    }

    pub fn read(path: &Path) -> Result<Self, ReadError> {
        Self::read_from(history::open(path)?)
    }

    /// Reads only what precedes the modules, and so cannot compare the checksum.
    pub fn read_head(path: &Path) -> Result<Self, ReadError> {
        let mut input = BufReader::new(history::open(path)?);
        read_header(&mut input)?;
        let records = std::iter::from_fn(|| next_record(&mut input).filter(|it| !it.is_in_table()));
        // On an error, reading the whole file gives a better message.
        records::decode(records.map(Ok), 0).or_else(|_| Self::read(path))
    }

    /// Reads a snapshot, and checks that every index in it is in range.
    pub fn read_from(input: impl Read) -> Result<Self, ReadError> {
        let body = Body::read_from(input)?;
        let (mut snapshot, contexts) = body.decode()?;
        snapshot.contexts.reserve_exact(contexts.len());
        for context in contexts {
            snapshot.contexts.push(context?);
        }
        Ok(snapshot)
    }
}

/// The records of a file whose checksum is right.
pub struct Body(Vec<u8>);

impl Body {
    pub fn read_from(mut input: impl Read) -> Result<Self, ReadError> {
        let checksum = read_header(&mut input)?;
        let mut body = Vec::new();
        input.read_to_end(&mut body)?;
        if blake3::hash(&body) != checksum {
            return Err(ReadError::damaged("wrong checksum; it is truncated or altered"));
        }
        Ok(Self(body))
    }

    /// Returns the snapshot without its contexts, and an iterator that decodes them one at a time.
    pub fn decode(
        &self,
    ) -> Result<(Snapshot, impl ExactSizeIterator<Item = Result<Context, ReadError>>), ReadError>
    {
        let (mut rest, mut contexts, mut others) = (self.0.as_slice(), vec![], vec![]);
        while !rest.is_empty() {
            let length = prost::decode_length_delimiter(&mut rest).map_err(ReadError::damaged)?;
            let record = rest.split_off(..length);
            let record = record.ok_or_else(|| ReadError::damaged("a record is cut short"))?;
            if records::is_context(record) { &mut contexts } else { &mut others }.push(record);
        }
        let parse = |record: &[u8]| Record::decode(record).map_err(ReadError::damaged);
        let name_bytes = 2 * MAX_NAME_BYTES + MAX_NAME_BYTES_PER_FILE_BYTE * self.0.len();
        let snapshot = records::decode(others.into_iter().map(parse), name_bytes)?;
        let locations = snapshot.locations.len();
        let context = move |record| records::decode_context(record, locations);
        Ok((snapshot, contexts.into_iter().map(context)))
    }
}

/// Returns the checksum.
fn read_header(mut input: impl Read) -> Result<[u8; blake3::OUT_LEN], ReadError> {
    if read_header_field(&mut input)?.as_ref() != Some(MAGIC) {
        return Err(ReadError::NotASnapshot);
    }
    let truncated = || ReadError::damaged("its header is cut short");
    match u32::from_le_bytes(read_header_field(&mut input)?.ok_or_else(truncated)?) {
        0 => return Err(ReadError::damaged("there is no format version 0")),
        1..=FORMAT_VERSION => {}
        newer => return Err(ReadError::NewerVersion(newer)),
    }
    read_header_field(&mut input)?.ok_or_else(truncated)
}

/// `None` at the end of the input, or on an error.
fn next_record(input: &mut impl BufRead) -> Option<Record> {
    let mut bytes = Vec::new();
    while bytes.last().is_none_or(|byte| byte & 0x80 != 0) && bytes.len() < 10 {
        bytes.extend(read_header_field::<1>(input).ok()??);
    }
    let length = prost::decode_length_delimiter(bytes.as_slice()).ok()?;
    input.take(length as u64).read_to_end(&mut bytes).ok()?;
    Record::decode_length_delimited(bytes.as_slice()).ok()
}

/// `None` when the input ends first.
fn read_header_field<const N: usize>(input: &mut impl Read) -> io::Result<Option<[u8; N]>> {
    let mut field = [0; N];
    match input.read_exact(&mut field) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        result => result.map(|()| Some(field)),
    }
}
