//! Reads the [table](profiler_common::shim::samples) in which the shim keeps its live samples.
//!
//! The process runs on meanwhile, and may have written anything there.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use profiler_common::python::{CODE_ADDRESS, split_word};
use profiler_common::shim::MAX_STACK_WORDS;
use profiler_common::shim::samples::{
    CHUNK_WORDS, CHUNKS, FIRST_CHUNKS, Link, UNLOADABLE, first, header,
};

use crate::event::{EarlierSample, EarlierSamples};
use crate::process;

type Chunk = [u64; CHUNK_WORDS];

/// The table as far as it was filled when the probes came on.
///
/// A later sample comes as a hit, with the weight of the reader's interval. Its time of birth cannot
/// tell it from an earlier one, because the shim's clock lags by some milliseconds.
#[derive(Clone, Copy)]
pub struct SampleTable {
    address: u64,
    last_serial: u64,
}

impl SampleTable {
    pub fn so_far(pid: u32, address: u64) -> Self {
        let mut header = Chunk::default();
        let read = File::open(process::proc_path(pid, "mem"))
            .and_then(|it| it.read_exact_at(bytemuck::cast_slice_mut(&mut header), address));
        // Reading the samples fails in the same way, and gives the cause.
        Self { address, last_serial: read.map_or(u64::MAX, |()| header[header::SERIAL]) }
    }
}

/// Gives the samples that are still live, with their ages at `time_ns`.
pub fn read(pid: u32, table: SampleTable, time_ns: u64) -> io::Result<EarlierSamples> {
    let memory = File::open(process::proc_path(pid, "mem"))?;
    let mut chunks = vec![Chunk::default(); FIRST_CHUNKS];
    memory.read_exact_at(bytemuck::cast_slice_mut(&mut chunks), table.address)?;
    let [used, more] = [header::USED, header::MORE].map(|it| chunks[0][it]);
    chunks.resize((used as usize).min(CHUNKS - 1) + 1, Chunk::default());
    memory.read_exact_at(
        bytemuck::cast_slice_mut(chunks.get_mut(FIRST_CHUNKS..).unwrap_or_default()),
        more,
    )?;
    Ok(parse(chunks, table.last_serial, time_ns))
}

/// Takes the addresses of Python code out of the stacks, and gives each with its id.
pub fn take_python_code(earlier: &mut EarlierSamples) -> BTreeSet<(u64, u64)> {
    let mut all = BTreeSet::new();
    for EarlierSample { frames, .. } in &mut earlier.samples {
        let pairs = frames.array_windows().filter(|[first, _]| first & CODE_ADDRESS != 0);
        all.extend(pairs.map(|&[address, word]| (address & !CODE_ADDRESS, split_word(word).0)));
        frames.retain(|word| word & CODE_ADDRESS == 0);
    }
    all
}

fn parse(mut chunks: Vec<Chunk>, last_serial: u64, time_ns: u64) -> EarlierSamples {
    let mut found = EarlierSamples { lost: chunks[0][header::LOST], ..EarlierSamples::default() };
    for index in 1..chunks.len() {
        let (words, Link { serial, is_live, mut next }) =
            (chunks[index], Link::unpack(chunks[index][0]));
        let (address, size) = (!words[first::ADDRESS], words[first::SIZE]);
        if !is_live || serial > last_serial {
            continue;
        }
        if serial <= chunks[0][header::DOUBTFUL] || address.checked_add(size).is_none() {
            found.has_doubtful = true;
            continue;
        }
        let mut frames = Vec::new();
        // Each chunk is taken once, so no chain can loop or be shared.
        while next != 0
            && frames.len() < MAX_STACK_WORDS
            && let Some(chunk) = chunks.get_mut(usize::from(next))
            && Link::unpack(chunk[0]).serial == serial
        {
            let [link, addresses @ ..] = std::mem::take(chunk);
            frames
                .extend(addresses.into_iter().take_while(|&it| it != 0).map(|it| it & !UNLOADABLE));
            next = Link::unpack(link).next;
        }
        // Otherwise it was freed while it was being read.
        if next == 0 {
            let (weight, end) = (words[first::WEIGHT], words[first::END] as u8);
            let age_ns = time_ns.saturating_sub(words[first::BORN_NS]);
            found.samples.push(EarlierSample { address, size, weight, age_ns, frames, end });
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(serial: u64, is_live: bool, next: u16) -> u64 {
        Link { serial, is_live, next }.pack()
    }

    #[test]
    fn only_whole_live_samples_from_before_the_probes_are_taken() {
        let first = |serial, is_live, next, born_ns| {
            [link(serial, is_live, next), !0x1000, 64, 900, born_ns, 0, 0, 0]
        };
        let chunks = vec![
            [7, 2, 9, 1, 0, 0, 0, 0],
            first(5, true, 2, 100),
            [link(5, false, 0), 11, 12 | UNLOADABLE, 0, 0, 0, 0, 0],
            first(6, false, 0, 100),
            first(7, true, 2, 100),
            // By the shim's clock, this one too is from before the probes.
            first(8, true, 0, 999),
            first(1, true, 0, 100),
        ];
        let EarlierSamples { samples, lost, has_doubtful } = parse(chunks, 7, 1000);
        let sample = EarlierSample {
            address: 0x1000,
            size: 64,
            weight: 900,
            age_ns: 900,
            frames: vec![11, 12],
            end: 0,
        };
        assert_eq!((samples, lost, has_doubtful), (vec![sample], 2, true));
    }

    #[test]
    fn no_table_gives_more_frames_than_it_has_words() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..200 {
            let mut chunk =
                |_| [link(random.u64(1..3), random.bool(), random.u16(..70)), !0, 1, 1, 1, 1, 1, 1];
            let mut chunks = Vec::from_iter((0..64).map(&mut chunk));
            chunks[0] = Chunk::default();
            let frames: usize = parse(chunks, 2, 9).samples.iter().map(|it| it.frames.len()).sum();
            assert!(frames < 64 * CHUNK_WORDS);
        }
    }
}
