//! Names code that a JIT compiler made, from the map that it writes for `perf`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use super::rooted;
use crate::snapshot::{Frame, Location, Snapshot};

/// Of a larger map the end is read, since later lines win.
const MAX_MAP_BYTES: u64 = 64 << 20;
const MAX_LINE_BYTES: usize = 4 << 10;

/// One line can name any number of locations, and each gets a copy.
const MAX_JIT_NAME_BYTES: usize = 64 << 20;

/// Names the locations without a module from `/tmp/perf-PID.map` in the target's `root`.
pub fn symbolize_jit_frames(snapshot: &mut Snapshot, root: &File, inner_pid: u32) {
    let is_jit = |at: &&mut Location| at.module.is_none();
    let locations: Vec<_> = snapshot.locations.iter_mut().filter(is_jit).collect();
    if locations.is_empty() {
        return;
    }
    let path = format!("/tmp/perf-{inner_pid}.map");
    let Some(map) = rooted::open_no_follow(root, path.as_ref()) else { return };
    // Anyone can make a file in /tmp, or link another's there.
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
    // Backwards, so that each address is named once however many lines cover it.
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

/// Begins at the start of a line. The last line may still be half written.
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
