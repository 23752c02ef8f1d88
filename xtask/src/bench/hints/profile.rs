//! An indexed profile as LLVM reads it, so that no code of ours stands between it and its score.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context as _, Result};

use crate::command::CommandExt;

pub const PROFDATA: &str = "llvm-profdata-22";

/// LLVM's default thresholds.
const COLD_SECONDS: f32 = 200.0;
const COLD_DENSITY: f32 = 0.05;

/// Contexts by LLVM's id of the full stack.
pub type Profile = HashMap<u64, Context>;

#[derive(Clone, Copy)]
pub struct Frame {
    pub guid: u64,
    pub line_offset: u32,
    pub column: u32,
}

#[derive(Default)]
pub struct Context {
    /// The leaf comes first.
    pub frames: Vec<Frame>,
    pub count: u64,
    pub bytes: u64,
    pub lifetime_ms: u64,
    /// The sum over blocks of a hundred times their accesses per byte per second.
    pub density_sum: u64,
    /// Whether any of the contexts that were added up here is cold.
    pub has_cold_part: bool,
}

impl Context {
    pub fn mean_seconds(&self) -> f32 {
        self.lifetime_ms as f32 / self.count as f32 / 1000.0
    }

    pub fn density(&self) -> f32 {
        self.density_sum as f32 / self.count as f32 / 100.0
    }

    pub fn is_cold(&self) -> bool {
        self.density() < COLD_DENSITY && self.mean_seconds() >= COLD_SECONDS
    }

    /// As LLVM's `computeFullStackId`. It leaves out what was inlined, in which two builds differ.
    fn id(&self) -> u64 {
        let mut hasher = blake3::Hasher::new();
        for frame in &self.frames {
            hasher.update(&frame.guid.to_le_bytes());
            hasher.update(&frame.line_offset.to_le_bytes()).update(&frame.column.to_le_bytes());
        }
        let mut id = [0; 8];
        hasher.finalize_xof().fill(&mut id);
        u64::from_le_bytes(id)
    }
}

pub fn read(path: &Path) -> Result<Profile> {
    let text = Command::new(PROFDATA).args(["show", "--memory"]).arg(path).capture()?.stdout;
    parse(&text)
        .with_context(|| format!("cannot parse what {PROFDATA} shows of {}", path.display()))
}

/// Gives each context the stack that it has in LLVM's profile. That ends at the first frame in a shared
/// library, such as libc's caller of `main` or `pthread_once`. It also keeps 32 bits of a line's
/// offset, of which clang compares 16. A call that the compiler has merged with another has line 0, and
/// a column that differs between builds.
pub fn paired_with(truth: &Profile, profile: Profile, is_own: impl Fn(u64) -> bool) -> Profile {
    let key = |frames: &[Frame]| {
        let position = |it: &Frame| {
            (it.line_offset as i16, if it.line_offset as i16 >= 0 { it.column } else { 0 })
        };
        Vec::from_iter(frames.iter().map(|it| (it.guid, position(it))))
    };
    let mut stacks = HashMap::<_, Vec<_>>::new();
    truth.values().for_each(|it| stacks.entry(key(&it.frames)).or_default().push(&it.frames));
    let mut paired = Profile::new();
    for context in profile.into_values() {
        let frames = &context.frames;
        let is_end = |&end: &usize| frames.get(end).is_none_or(|it| !is_own(it.guid));
        let theirs = (1..=frames.len())
            .rev()
            .filter(is_end)
            .find_map(|end| stacks.get(&key(&frames[..end])));
        for frames in theirs.map_or(&[frames][..], Vec::as_slice) {
            add(&mut paired, Context { frames: frames.to_vec(), ..context });
        }
    }
    paired
}

fn add(profile: &mut Profile, context: Context) {
    let sum = profile.entry(context.id()).or_default();
    sum.has_cold_part |= context.is_cold();
    sum.frames = context.frames;
    sum.count += context.count;
    sum.bytes += context.bytes;
    sum.lifetime_ms += context.lifetime_ms;
    sum.density_sum += context.density_sum;
}

fn parse(yaml: &str) -> Result<Profile> {
    let mut profile = Profile::new();
    for record in yaml.split("- GUID:").skip(1) {
        let guid = number(record, "")?;
        let sites = record.split("CallSites:").next().unwrap_or_default();
        for site in sites.split("- Callstack:").skip(1) {
            let context = Context {
                frames: site.split('{').skip(1).map(frame).collect::<Result<_>>()?,
                count: number(site, "AllocCount:")?,
                bytes: number(site, "TotalSize:")?,
                lifetime_ms: number(site, "TotalLifetime:")?,
                density_sum: number(site, "TotalLifetimeAccessDensity:")?,
                has_cold_part: false,
            };
            // Each function that the leaf was inlined into lists the context again.
            if context.frames.first().is_some_and(|leaf| leaf.guid == guid) {
                add(&mut profile, context);
            }
        }
    }
    Ok(profile)
}

fn frame(text: &str) -> Result<Frame> {
    Ok(Frame {
        guid: number(text, "Function:")?,
        line_offset: number(text, "LineOffset:")?.try_into()?,
        column: number(text, "Column:")?.try_into()?,
    })
}

fn number(text: &str, key: &str) -> Result<u64> {
    let word = text.split_once(key).and_then(|(_, rest)| rest.split_whitespace().next());
    let word = word.with_context(|| format!("no `{key}`"))?.trim_end_matches(',');
    let parsed =
        word.strip_prefix("0x").map_or_else(|| word.parse(), |it| u64::from_str_radix(it, 16));
    parsed.with_context(|| format!("`{word}` after `{key}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(guid: u64, lifetime_ms: u64, density_sum: u64) -> String {
        format!(
            "  - GUID:            {guid:#x}
    AllocSites:
      - Callstack:
          - {{ Function: 0x1, LineOffset: 25, Column: 27, IsInlineFrame: true }}
          - {{ Function: 0x2, LineOffset: 6, Column: 9, IsInlineFrame: false }}
        MemInfoBlock:
          AllocCount:      2
          TotalSize:       64
          TotalLifetime:   {lifetime_ms}
          TotalLifetimeAccessDensity: {density_sum}
    CallSites:
      - Frames:
          - {{ Function: 0x1, LineOffset: 25, Column: 27, IsInlineFrame: true }}
"
        )
    }

    #[test]
    fn an_inlined_context_counts_once() {
        let profile = parse(&(record(2, 0, 0) + &record(1, 0, 0))).unwrap();
        let contexts = profile.values().map(|it| (it.frames.len(), it.count, it.bytes));
        assert_eq!(Vec::from_iter(contexts), [(2, 2, 64)]);
    }

    #[test]
    fn a_stack_is_paired_up_to_a_foreign_frame_and_by_16_bits_of_its_lines() {
        let ours = || parse(&record(1, 0, 0)).unwrap();
        let mut leaf = ours().into_values().next().unwrap();
        leaf.frames.truncate(1);
        leaf.frames[0].line_offset |= 0xffff << 16;
        let truth = Profile::from([(leaf.id(), leaf)]);
        let is_paired = |last_own| {
            paired_with(&truth, ours(), |it| it <= last_own).keys().all(|id| truth.contains_key(id))
        };
        assert_eq!([1, 2].map(is_paired), [true, false]);
    }

    #[test]
    fn a_cold_context_passes_both_thresholds() {
        let is_cold = |(lifetime_ms, density_sum)| {
            parse(&record(1, lifetime_ms, density_sum)).unwrap().values().all(Context::is_cold)
        };
        assert_eq!([(400_000, 9), (399_000, 9), (400_000, 10)].map(is_cold), [true, false, false]);
    }
}
