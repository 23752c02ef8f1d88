//! Keeps the live samples with their stacks, for a reader that comes later.

use core::iter::successors;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::interpreter::sample::PythonFrames;
use crate::python::{CODE_ADDRESS, FRAME, UNKNOWN_FRAMES, split_word};
use crate::shared::samples::{CHUNK_WORDS, CHUNKS, FIRST_CHUNKS, Link, UNLOADABLE, first, header};
use crate::shared::{MAX_FRAMES, end};
use crate::thread::thread;
use crate::unwind::{Cursor, Walk, modules};
use crate::{clock, loader, markers, sys};

/// A sample is named by its first chunk. 0 stands for none.
pub type Sample = u16;

type Chunk = [AtomicU64; CHUNK_WORDS];

/// The words of a first chunk that only the shim reads: the last chunk, and the count of chunks
/// with [`UNLOADABLE`] if any frame has that.
const LAST: usize = 6;
const COUNT: usize = 7;

#[repr(align(64))]
struct Table([Chunk; FIRST_CHUNKS]);

#[cfg_attr(all(preload, not(inserted)), unsafe(export_name = "memprofd_samples_v1"))]
static TABLE: Table = Table([const { [const { AtomicU64::new(0) }; CHUNK_WORDS] }; FIRST_CHUNKS]);

/// The first free chunk. The bits above it count its changes, so that a stale one does not match.
static FREE: AtomicU64 = AtomicU64::new(0);
static CHUNKS_IN_USE: AtomicU64 = AtomicU64::new(0);
static WITH_UNLOADABLE_FRAMES: AtomicU64 = AtomicU64::new(0);

fn chunk(index: u16) -> &'static Chunk {
    let more = || TABLE.0[0][header::MORE].load(Acquire) as *const Chunk;
    // SAFETY: no later chunk is handed out before they are mapped.
    TABLE
        .0
        .get(usize::from(index))
        .unwrap_or_else(|| unsafe { &*more().add(usize::from(index) - FIRST_CHUNKS) })
}

/// A small program is spared the rest of the table, which would count against its limits.
pub fn grow() -> bool {
    sys::map_once(&TABLE.0[0][header::MORE], (CHUNKS - FIRST_CHUNKS) * size_of::<Chunk>()).is_some()
}

fn link(index: u16) -> Link {
    Link::unpack(chunk(index)[0].load(Acquire))
}

fn set_link(index: u16, link: Link) {
    chunk(index)[0].store(link.pack(), Release);
}

fn with_first_free(old: u64, index: u16) -> u64 {
    (old | 0xffff).wrapping_add(1) | u64::from(index)
}

fn take_chunk(serial: u64) -> Option<u16> {
    let pop = |old| (old as u16 != 0).then(|| with_first_free(old, link(old as u16).next));
    let add = |used| {
        (used < FIRST_CHUNKS as u64 - 1 || (used < CHUNKS as u64 - 1 && grow())).then_some(used + 1)
    };
    let unused = |_| chunk(0)[header::USED].try_update(Relaxed, Relaxed, add).map(|it| it + 1);
    let index = FREE.try_update(AcqRel, Acquire, pop).or_else(unused).ok()? as u16;
    set_link(index, Link { serial, is_live: false, next: 0 });
    Some(index)
}

/// The interval at which samples are kept. It widens as the table fills, so that any heap fits.
pub fn interval() -> u64 {
    let free = (CHUNKS as u64).saturating_sub(CHUNKS_IN_USE.load(Relaxed)).max(1);
    markers::DEFAULT_INTERVAL << (2 * (CHUNKS as u64 / free).checked_ilog2().unwrap_or(0))
}

/// Notes a block with the thread's stack, and gives 0 if there is no room. It is not live yet.
#[inline(never)]
pub fn add(address: usize, size: u64, weight: u64) -> Sample {
    let serial = chunk(0)[header::SERIAL].fetch_add(1, Relaxed) + 1;
    let Some(sample) = take_chunk(serial) else { return 0 };
    let (mut last, mut count, mut position, mut marks) = (sample, 1, CHUNK_WORDS, 0);
    let mut push = |frame: u64| {
        if position >= CHUNK_WORDS {
            let next = take_chunk(serial)?;
            set_link(last, Link { serial, is_live: false, next });
            chunk(next).iter().skip(1).for_each(|word| word.store(0, Relaxed));
            (last, count, position) = (next, count + 1, 1);
        }
        chunk(last).get(position)?.store(frame, Relaxed);
        (position, marks) = (position + 1, marks | frame & UNLOADABLE);
        Some(())
    };
    let (mut walk, own_code) = (Walk::new(thread(), Cursor::here()), loader::own_code());
    let mut python = PythonFrames::default();
    let end = (0..MAX_FRAMES).find_map(|_| {
        let (rule, Cursor { pc, sp, .. }) = (walk.rule(), walk.at);
        let frame = pc as u64 | if rule.is_permanent() { 0 } else { UNLOADABLE };
        let is_kept = own_code.contains(&pc) || push(frame).is_some();
        let end = if is_kept { walk.step(rule).err() } else { Some(end::NO_ROOM) };
        end.or_else(|| {
            python.push_inside(pc, sp..walk.at.sp, &mut push).is_none().then_some(end::NO_ROOM)
        })
    });
    let end = if end == Some(end::NO_ROOM) || python.push_rest(push).is_some() {
        end
    } else {
        Some(end::NO_ROOM)
    };
    let words = chunk(sample);
    words[first::ADDRESS].store(!address as u64, Relaxed);
    words[first::SIZE].store(size, Relaxed);
    words[first::WEIGHT].store(weight, Relaxed);
    words[first::BORN_NS].store(clock::ns(clock::MONOTONIC_COARSE), Relaxed);
    words[first::END].store(end.unwrap_or(end::TOO_MANY_FRAMES).into(), Relaxed);
    words[LAST].store(last.into(), Relaxed);
    words[COUNT].store(count | marks, Relaxed);
    CHUNKS_IN_USE.fetch_add(count, Relaxed);
    WITH_UNLOADABLE_FRAMES.fetch_add((marks != 0).into(), Relaxed);
    sample
}

/// Why its stack ends, and the frames from the innermost.
pub fn stack(sample: Sample) -> Option<(u64, impl ExactSizeIterator<Item = usize>)> {
    let mut frames = words(sample).filter(|it| it & CODE_ADDRESS == 0);
    let (end, count) = (chunk(sample)[first::END].load(Relaxed), frames.clone().count());
    (sample != 0).then(|| {
        (end, (0..count).map(move |_| (frames.next().unwrap_or(0) & !UNLOADABLE) as usize))
    })
}

/// The address and the id of the code of each of its Python frames.
pub fn python_code(sample: Sample) -> impl Iterator<Item = (u64, u64)> {
    let mut last = 0;
    words(sample).filter_map(move |word| {
        let address = core::mem::replace(&mut last, word) & !CODE_ADDRESS;
        (word & FRAME != 0 && word != UNKNOWN_FRAMES).then_some((address, split_word(word).0))
    })
}

fn words(sample: Sample) -> impl Iterator<Item = u64> + Clone {
    let words = chain(sample).flat_map(|index| chunk(index).iter().skip(1));
    words.map(|it| it.load(Relaxed)).take_while(|&it| it != 0)
}

/// The chunks that hold a sample's frames.
fn chain(sample: Sample) -> impl Iterator<Item = u16> + Clone {
    let all = successors(Some(sample), |&it| Some(link(it).next).filter(|&it| it != 0));
    all.skip(1).take(MAX_FRAMES)
}

/// How many blocks it stands for, and its age.
pub fn blocks_and_age_ns(sample: Sample) -> (u64, u64) {
    let [size, weight, born_ns] = [first::SIZE, first::WEIGHT, first::BORN_NS]
        .map(|it| chunk(sample).get(it).map_or(0, |it| it.load(Relaxed)));
    (
        weight.saturating_add(size / 2) / size.max(1),
        clock::ns(clock::MONOTONIC_COARSE).saturating_sub(born_ns),
    )
}

/// For a sample that is not live yet.
pub fn set_address(sample: Sample, address: usize) {
    chunk(sample)[first::ADDRESS].store(!address as u64, Relaxed);
}

/// A reader takes only the samples that are live.
pub fn set_live(sample: Sample, is_live: bool) {
    if sample != 0 {
        set_link(sample, Link { is_live, ..link(sample) });
    }
}

pub fn remove(sample: Sample) {
    if sample == 0 {
        return;
    }
    let (last, count) = (chunk(sample)[LAST].load(Relaxed), chunk(sample)[COUNT].load(Relaxed));
    set_live(sample, false);
    CHUNKS_IN_USE.fetch_sub(count & !UNLOADABLE, Relaxed);
    WITH_UNLOADABLE_FRAMES.fetch_sub((count & UNLOADABLE != 0).into(), Relaxed);
    let _always = FREE.try_update(AcqRel, Acquire, |old| {
        set_link(last as u16, Link { next: old as u16, ..Link::default() });
        Some(with_first_free(old, sample))
    });
}

pub fn note_loss() {
    chunk(0)[header::LOST].fetch_add(1, Relaxed);
}

/// Any of the samples so far may have been freed.
pub fn doubt_all() {
    chunk(0)[header::DOUBTFUL].fetch_max(chunk(0)[header::SERIAL].load(Relaxed), Relaxed);
}

/// Erases the frames in libraries that have gone, since other code may come to their addresses.
pub fn forget_unloaded_frames() {
    if WITH_UNLOADABLE_FRAMES.load(Relaxed) == 0 {
        return;
    }
    let has_any = |&it: &u16| link(it).is_live && chunk(it)[COUNT].load(Relaxed) & UNLOADABLE != 0;
    let mut loaded = 0..0;
    for sample in (1..=chunk(0)[header::USED].load(Relaxed) as u16).filter(has_any) {
        let serial = link(sample).serial;

        for index in chain(sample).take_while(|&it| link(it).serial == serial) {
            for word in chunk(index).iter().skip(1) {
                let frame = word.load(Relaxed);
                let pc = (frame & !UNLOADABLE) as usize;
                if frame <= UNLOADABLE || loaded.contains(&pc) {
                    continue;
                }
                match modules::find(pc) {
                    Some(module) => loaded = module.code(),
                    // Another thread may have freed the sample meanwhile.
                    None if link(index).serial != serial => {}
                    None => _ = word.compare_exchange(frame, UNLOADABLE, Relaxed, Relaxed),
                }
            }
        }
    }
}
