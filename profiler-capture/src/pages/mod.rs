//! Scans the accessed bits of the blocks that the shim has given pages of their own.
//!
//! A scan clears only the bits that it has found set. So a touch between reading and clearing falls
//! into an interval that counts as touched already, and a cold block costs the process nothing.

mod kernel;
mod lock;
mod table;

use std::collections::hash_map::Entry;
use std::fs::File;
use std::hash::BuildHasher;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use profiler_common::shim::pages::{MAX_BLOCKS, MAX_BYTES, header, obstacle};
use profiler_profile::os::{monotonic_ns, thread_cpu_time};
use profiler_profile::snapshot::{BlindSpot, ProcessInfo, Safeguard};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::event::{PageReading, PageScan, PlacedBlock, Touch};
use crate::process;
use kernel::MappingState;
use table::Table;

const PAGE_BYTES: u64 = 4096;

pub const SCAN_EVERY: Duration = Duration::from_secs(1);

/// A block's first second is left out, since every block is filled.
const SETTLING_NS: u64 = 1_000_000_000;

/// Reading `smaps` can hold up the process's `mmap`. So it takes about one part in this many of the time.
const PERIOD_PER_SCAN_TIME: u32 = 200;

/// All scans together take at most one part in this many of the host's processor time.
const HOST_TIME_PER_SCAN_TIME: u32 = 100;

/// A page whose bit is cleared costs the process up to half a microsecond, and each flush of the TLB
/// as much as this many pages. The rate is thus about 0.15% of a processor.
const FLUSH_PAGES: f64 = 8.0;
const PAGES_PER_SECOND: f64 = 3000.0;
const MAX_SAVED_PAGES: f64 = (MAX_BYTES / PAGE_BYTES) as f64 + MAX_BLOCKS as f64 * FLUSH_PAGES;

/// Its clones count the scanners.
static SCANNERS: std::sync::LazyLock<Arc<()>> = std::sync::LazyLock::new(Arc::default);

pub struct PageScanner {
    shim: Arc<File>,
    table_address: u64,
    lock: Option<File>,
    /// These are as of the last scan.
    scanned_ns: u64,
    forks: u64,
    blocks: FxHashMap<PlacedBlock, Watch>,
    spent_pages: f64,
    due_ns: u64,
    counted: Arc<()>,
}

#[derive(Clone, Copy, Default)]
struct Watch {
    /// Why the interval that has begun cannot show the block untouched.
    blind_spot: Option<BlindSpot>,
    /// In how many intervals in a row it was touched.
    streak: u32,
    cleared_ns: u64,
    advice: u64,
}

impl Watch {
    fn is_busy(self) -> bool {
        self.streak >= 4
    }
}

impl PageScanner {
    pub fn new(shim: Arc<File>, table_address: u64) -> Self {
        Self {
            shim,
            table_address,
            lock: None,
            scanned_ns: 0,
            forks: 0,
            blocks: FxHashMap::default(),
            spent_pages: 0.0,
            due_ns: 0,
            counted: Arc::clone(&SCANNERS),
        }
    }

    pub fn is_due(&self, time_ns: u64) -> bool {
        time_ns >= self.due_ns
    }

    /// It takes the blocks that were born by `time_ns`. Gives `None` if the process has gone.
    pub fn scan(
        &mut self,
        process: &ProcessInfo,
        time_ns: u64,
        is_same_image: impl Fn() -> bool,
    ) -> Option<PageScan> {
        let start = thread_cpu_time();
        let scan = self.try_scan(process, time_ns, &is_same_image);
        let (took, cpus) = (thread_cpu_time() - start, std::thread::available_parallelism());
        let scanners_per_cpu =
            (Arc::strong_count(&self.counted) - 1) as f64 / cpus.map_or(1, usize::from) as f64;
        let rest = (took * PERIOD_PER_SCAN_TIME).saturating_sub(SCAN_EVERY);
        let rest = rest.max((took * HOST_TIME_PER_SCAN_TIME).mul_f64(scanners_per_cpu));
        self.due_ns = time_ns + rest.as_nanos() as u64;
        scan.unwrap_or_else(|error| {
            log::debug!("cannot scan the pages of process {}: {error:#}", process.pid);
            self.blocks.clear();
            // Most errors only mean that the process is exiting.
            let errno = error.downcast_ref::<std::io::Error>().and_then(|it| it.raw_os_error());
            let errno = errno.map(Errno::from_raw).or(error.downcast_ref().copied());
            errno.is_some_and(is_refusal).then(|| refusal(Safeguard::PagesPrivilege))
        })
    }

    fn try_scan(
        &mut self,
        process: &ProcessInfo,
        time_ns: u64,
        is_same_image: &dyn Fn() -> bool,
    ) -> Result<Option<PageScan>> {
        let pid = process.pid;
        let (pidfd, memory) =
            (process::open_pidfd(pid)?, File::open(process::proc_path(pid, "mem"))?);
        let table = Table::read(&memory, self.table_address)?;
        let canary = table.header[header::CANARY];
        if self.lock.is_none() {
            let key = FxBuildHasher.hash_one((
                self.table_address,
                process.inner_pid,
                process.start_ticks,
            ));
            self.lock = lock::take(&self.shim, key)?;
            if self.lock.is_none() {
                return Ok(Some(refusal(Safeguard::PagesOtherReader)));
            }
        }
        let mut addresses = Vec::from_iter(table.entries.iter().map(|it| it.pages.start));
        addresses.extend(addresses.first().map(|_| canary));
        addresses.sort_unstable();
        let (mappings, now_ns) = (kernel::mappings_at(pid, &addresses)?, monotonic_ns());
        let state_at = |address: u64| {
            let found = mappings.get(mappings.partition_point(|it| it.range.end <= address));
            found.filter(|it| it.range.start <= address)
        };
        // A block that was freed meanwhile may have been read as a part of other memory.
        let mut after = Table::read(&memory, self.table_address)?;
        after.entries.retain(|it| table.has(&it.block) && it.block.born_ns <= time_ns);
        if !is_same_image() {
            return Ok(None);
        }

        let has_lost_bits = state_at(canary).is_none_or(|it| it.referenced_bytes == 0);
        if has_lost_bits && !addresses.is_empty() {
            // The kernel marks a page as referenced when it reads it for us.
            memory.read_exact_at(&mut [0], canary)?;
        }
        let forks = after.header[header::FORKS];
        let has_forked = std::mem::replace(&mut self.forks, forks) != forks;
        let since_ns = std::mem::replace(&mut self.scanned_ns, now_ns);
        let seconds = (now_ns - since_ns) as f64 * 1e-9;
        self.spent_pages = (self.spent_pages - seconds * PAGES_PER_SECOND).max(0.0);

        let pagemap = File::open(process::proc_path(pid, "pagemap"))?;
        let (earlier, mut readings, mut to_clear) =
            (std::mem::take(&mut self.blocks), vec![], vec![]);
        let mut contexts = FxHashMap::default();
        for table::Entry { block, pages, context, advice } in after.entries {
            let Some(state) = state_at(pages.start) else { continue };
            let blind_spot = blind_spot(state, &pages, &pagemap)?;
            let is_referenced = state.referenced_bytes > 0;
            let last = earlier
                .get(&block)
                .filter(|_| since_ns.saturating_sub(block.born_ns) >= SETTLING_NS);
            let touch = last.map(|last| match last.blind_spot.or(blind_spot) {
                Some(spot) => Touch::Blind(spot),
                None if is_referenced => Touch::Touched,
                None if has_forked => Touch::Blind(BlindSpot::Forked),
                None if has_lost_bits || advice != last.advice => {
                    Touch::Blind(BlindSpot::ClearedByOther)
                }
                None => Touch::Untouched,
            });
            let streak =
                last.filter(|_| touch == Some(Touch::Touched)).map_or(0, |it| it.streak + 1);
            let watch = Watch {
                blind_spot,
                streak,
                advice,
                cleared_ns: last.map_or(0, |it| it.cleared_ns),
            };
            if is_referenced && matches!(blind_spot, None | Some(BlindSpot::NotCleared)) {
                to_clear.push((block, watch, pages, state.referenced_bytes / PAGE_BYTES));
            }
            let was_watched =
                !is_referenced && state.resident_bytes > 0 && !earlier.contains_key(&block);
            self.blocks.insert(block, watch);
            let totals = match contexts.entry(context) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(table::totals_at(&memory, context)?),
            };
            readings.push(PageReading { block, touch, totals, was_watched });
        }
        self.clear(&pidfd, to_clear)?;

        let safeguard = match after.header[header::OBSTACLE] {
            obstacle::NONE => None,
            obstacle::NOT_STARTED if since_ns == 0 => None,
            obstacle::FILTER => Some(Safeguard::PagesSeccomp),
            _ => Some(Safeguard::PagesAllocator),
        };
        Ok(Some(PageScan {
            seconds,
            readings,
            sample_bytes: after.header[header::WIDEST_INTERVAL],
            safeguard: safeguard.map(|it| it.name().into()),
        }))
    }

    /// Takes each block with its pages, and how many of those are referenced.
    fn clear(
        &mut self,
        pidfd: &OwnedFd,
        mut blocks: Vec<(PlacedBlock, Watch, Range<u64>, u64)>,
    ) -> Result<()> {
        blocks.sort_by_key(|(_, watch, _, referenced)| {
            (watch.is_busy(), watch.cleared_ns, *referenced)
        });
        for (block, mut watch, pages, referenced) in blocks {
            let spent_pages = self.spent_pages + referenced as f64 + FLUSH_PAGES;
            // Busy blocks leave the savings to the new ones.
            let is_affordable = spent_pages <= MAX_SAVED_PAGES
                && (!watch.is_busy() || self.spent_pages <= PAGES_PER_SECOND);
            match is_affordable.then(|| kernel::clear(pidfd, &pages)) {
                Some(Ok(())) => {
                    (self.spent_pages, watch.cleared_ns) = (spent_pages, self.scanned_ns)
                }
                Some(Err(error)) if is_refusal(error) => {
                    return Err(error.into());
                }
                // It goes on counting as touched.
                _ if watch.is_busy() => {}
                _ => watch.blind_spot = Some(BlindSpot::NotCleared),
            }
            self.blocks.insert(block, watch);
        }
        Ok(())
    }
}

fn is_refusal(errno: Errno) -> bool {
    matches!(errno, Errno::EPERM | Errno::EACCES | Errno::ENOSYS)
}

fn refusal(safeguard: Safeguard) -> PageScan {
    PageScan { safeguard: Some(safeguard.name().into()), ..PageScan::default() }
}

/// Why the bits of these pages say nothing now.
fn blind_spot(
    state: &MappingState,
    pages: &Range<u64>,
    pagemap: &File,
) -> Result<Option<BlindSpot>> {
    let Range { start, end } = state.range;
    // Two placed neighbours may be one mapping, which can show only that neither was touched.
    let is_mixed = end < pages.end
        || end - start > 2 * (pages.end - pages.start) + (1 << 20)
        || (state.range != *pages && state.referenced_bytes > 0);
    Ok(match () {
        () if state.is_locked => Some(BlindSpot::Locked),
        () if state.is_shared => Some(BlindSpot::Forked),
        () if state.is_swapped => Some(BlindSpot::Swapped),
        () if is_mixed => Some(BlindSpot::NotCleared),
        () if state.resident_bytes == end - start => None,
        () => (kernel::present_bytes(pagemap, &state.range)? > state.resident_bytes)
            .then_some(BlindSpot::Unwritten),
    })
}
