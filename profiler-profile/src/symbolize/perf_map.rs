//! Symbolizes JIT-compiled code from the map file that the runtime writes for `perf`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use nix::fcntl::OFlag;

use super::rooted;
use crate::snapshot::{Frame, Location, Snapshot};

/// Only the end of a larger map is read, because later lines override earlier ones.
const MAX_MAP_BYTES: u64 = 64 << 20;
const MAX_LINE_BYTES: usize = 4 << 10;

/// One line can cover any number of locations, and each of them gets a copy of its name.
const MAX_JIT_NAME_BYTES: usize = 64 << 20;

/// Symbolizes the locations without a module from `/tmp/perf-PID.map` in the target's `root`.
pub fn symbolize_jit_frames(snapshot: &mut Snapshot, root: &File) {
    let is_jit = |at: &&mut Location| at.module.is_none() && !at.is_python();
    let locations: Vec<_> = snapshot.locations.iter_mut().filter(is_jit).collect();
    if locations.is_empty() {
        return;
    }
    let path = format!("/tmp/perf-{}.map", snapshot.process.inner_pid);
    let Some(map) = rooted::open(root, path.as_ref(), OFlag::O_NOFOLLOW) else { return };
    // Anyone can create a file in /tmp, or hard-link another user's file there.
    let owners = [0, snapshot.process.uid];
    if !map.metadata().is_ok_and(|it| owners.contains(&it.uid()) && it.nlink() == 1) {
        return;
    }
    let Ok(text) = read_end(map) else { return };

    let mut unnamed = BTreeMap::<_, Vec<_>>::new();
    for location in locations {
        unnamed.entry(location.offset).or_default().push(location);
    }
    let mut named_bytes = 0;
    // Read backwards, so that each address takes the last line that covers it and is then done.
    for (range, name) in text.rsplit(|&byte| byte == b'\n').skip(1).filter_map(parse_line) {
        for location in unnamed.extract_if(range, |_, _| true).flat_map(|(_, alike)| alike) {
            let function = String::from_utf8_lossy(name).into_owned();
            named_bytes += function.len();
            if named_bytes > MAX_JIT_NAME_BYTES {
                return;
            }
            location.frames = vec![Frame { function, source: None }];
        }
        if unnamed.is_empty() {
            break;
        }
    }
}

/// The result begins at the start of a line. Its last line may be only partly written.
fn read_end(map: File) -> io::Result<Vec<u8>> {
    let skipped = map.metadata()?.len().saturating_sub(MAX_MAP_BYTES);
    let mut reader = BufReader::new(map);
    reader.seek(SeekFrom::Start(skipped))?;
    let mut reader = reader.take(MAX_MAP_BYTES);
    if skipped > 0 {
        reader.skip_until(b'\n')?;
    }
    let mut text = Vec::new();
    reader.read_to_end(&mut text)?;
    Ok(text)
}

/// `START SIZE name`, with the numbers in hexadecimal.
fn parse_line(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    (line.len() <= MAX_LINE_BYTES).then_some(())?;
    let mut fields = line.splitn(3, |&byte| byte == b' ');
    let mut number = || {
        let digits = str::from_utf8(fields.next()?).ok()?;
        u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
    };
    let (start, size) = (number()?, number()?);
    let name = fields.next().map(<[u8]>::trim_ascii).filter(|name| !name.is_empty())?;
    Some((start..start.checked_add(size)?, name))
}
