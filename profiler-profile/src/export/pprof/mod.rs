//! Streams heap profiles in pprof's format.

mod messages;
mod scrapes;

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use messages::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};
use prost::Message;
use rustc_hash::FxHashMap;
pub use scrapes::Scrapes;

use crate::labels::Labels;
use crate::snapshot::{Capture, ContextStats, Frame, MergedContext, Place, Segment, View};
use crate::symbolize::demangle;

pub(super) const SAMPLE_TYPES: [(&str, &str); 4] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
];

/// Pyroscope and Parca name a profile by this too, and know Go's as a heap profile.
pub(super) const PERIOD_TYPE: (&str, &str) = ("space", "bytes");

/// How many locations or samples are held before they are written.
const BATCH: usize = 256;

/// One gzipped profile of any number of processes, which their samples' labels tell apart.
pub struct PprofWriter<W: Write> {
    out: GzEncoder<W>,
    /// How many of [`SAMPLE_TYPES`] are written.
    measures: usize,
    unwritten: Profile,
    strings: FxHashMap<String, i64>,
    /// Ids by linkage name, file and declaration line.
    functions: FxHashMap<(i64, i64, u32), u64>,
    mapping_count: u64,
    location_count: u64,
    /// From the first attach to the last snapshot, since the Unix epoch.
    span_ns: Option<(u64, u64)>,
}

impl<W: Write> PprofWriter<W> {
    pub fn new(out: W) -> Self {
        Self::with_live(out, true)
    }

    /// Without `has_live`, the profile leaves out the two `inuse` sample types.
    pub(crate) fn with_live(out: W, has_live: bool) -> Self {
        let measures = if has_live { SAMPLE_TYPES.len() } else { 2 };
        let mut writer = Self {
            measures,
            out: GzEncoder::new(out, Compression::fast()),
            unwritten: Profile::default(),
            strings: FxHashMap::default(),
            functions: FxHashMap::default(),
            mapping_count: 0,
            location_count: 0,
            span_ns: None,
        };
        writer.string("");
        for (kind, unit) in &SAMPLE_TYPES[..measures] {
            let sample_type = ValueType { kind: writer.string(kind), unit: writer.string(unit) };
            writer.unwritten.sample_type.push(sample_type);
        }
        let (kind, unit) = PERIOD_TYPE;
        let period_type = ValueType { kind: writer.string(kind), unit: writer.string(unit) };
        // The values are not to be scaled, since estimates are so already.
        (writer.unwritten.period_type, writer.unwritten.period) = (Some(period_type), 1);
        writer
    }

    pub fn add(&mut self, view: &View) -> io::Result<()> {
        self.add_adjusted(view, &view.snapshot.process.labels, |_, values| values)
    }

    pub(crate) fn add_comment(&mut self, text: &str) {
        let comment = self.string(text);
        self.unwritten.comment.push(comment);
    }

    /// `adjust` may change a context's values, which are in the order of [`SAMPLE_TYPES`].
    fn add_adjusted(
        &mut self,
        view: &View,
        more_labels: &Labels,
        mut adjust: impl FnMut(&MergedContext, [u64; 4]) -> [u64; 4],
    ) -> io::Result<()> {
        self.add_capture(view);
        let first_mappings = self.add_mappings(view);
        let first_location = self.location_count + 1;
        for places in view.places.chunks(BATCH) {
            places.iter().for_each(|place| self.add_location(view, place, &first_mappings));
            self.write_batch()?;
        }

        let process = &view.snapshot.process;
        let mut labels = vec![
            self.label("pid", &process.pid.to_string()),
            self.label("comm", &process.comm),
            self.label("exec_count", &process.exec_count.to_string()),
        ];
        labels.extend(more_labels.iter().map(|(key, text)| self.label(key, text)));
        for contexts in view.contexts.chunks(BATCH) {
            for context in contexts {
                let values = adjust(context, values_of(context.stats()));
                let truncation =
                    context.truncation().map(|truncation| self.label("cut", truncation.name()));
                self.unwritten.sample.push(Sample {
                    location_id: view.stack(context).map(|at| first_location + at as u64).collect(),
                    value: values.map(signed)[..self.measures].into(),
                    label: labels.iter().copied().chain(truncation).collect(),
                });
            }
            self.write_batch()?;
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        let (start, end) = self.span_ns.unwrap_or_default();
        // pprof defaults to the last type, which is near zero for a program that ran to its end.
        self.finish_as(start, end - start, "alloc_space")
    }

    fn finish_as(mut self, unix_ns: u64, duration_ns: u64, default_type: &str) -> io::Result<()> {
        self.unwritten.time_nanos = signed(unix_ns);
        self.unwritten.duration_nanos = signed(duration_ns);
        self.unwritten.default_sample_type = self.string(default_type);
        self.write_batch()?;
        self.out.try_finish()
    }

    fn add_capture(&mut self, view: &View) {
        let snapshot = view.snapshot;
        let (start, end) = (snapshot.capture.started_unix_ns, snapshot.capture.taken_unix_ns());
        let (first, last) = self.span_ns.unwrap_or((start, end));
        self.span_ns = Some((first.min(start), last.max(end)));
        if !snapshot.is_exact() {
            let (pid, lost, basis) =
                (snapshot.process.pid, snapshot.losses.total(), snapshot.basis());
            let Capture { coverage, duration_ns, .. } = snapshot.capture;
            let (mode, share) = (coverage.mode(), coverage.share_of(duration_ns));
            self.add_comment(&format!("pid {pid} is not exact: {lost} events were lost; mode {mode}, coverage {share:.4}, basis {basis}"));
        }
    }

    /// Adds a mapping for each segment, and returns the id of each module's first.
    fn add_mappings(&mut self, view: &View) -> Vec<u64> {
        let modules = &view.snapshot.modules;
        let mut known = vec![(false, false); modules.len()];
        for place in &view.places {
            if let Some(module) = place.module {
                let (has_names, has_source) = &mut known[module as usize];
                *has_names |= !place.frames.is_empty();
                *has_source |= place.has_source();
            }
        }
        // pprof assumes that the first mapping is the executable.
        let mut order: Vec<_> = (0..modules.len()).collect();
        order.sort_by_key(|&index| !modules[index].is_main);

        let mut first_mappings = vec![0; modules.len()];
        for index in order {
            let (module, (has_names, has_source)) = (&modules[index], known[index]);
            first_mappings[index] = self.mapping_count + 1;
            for segment in &module.segments {
                self.mapping_count += 1;
                let mapping = Mapping {
                    id: self.mapping_count,
                    memory_start: segment.vaddr,
                    memory_limit: segment.vaddr.saturating_add(segment.size),
                    file_offset: segment.file_offset,
                    filename: self.string(&module.path.to_string_lossy()),
                    build_id: self.string(&hex::encode(&module.build_id)),
                    has_functions: has_names,
                    has_filenames: has_source,
                    has_line_numbers: has_source,
                    has_inline_frames: has_source,
                };
                self.unwritten.mapping.push(mapping);
            }
        }
        first_mappings
    }

    fn add_location(&mut self, view: &View, place: &Place, first_mappings: &[u64]) {
        let mapped = place.module.and_then(|module| {
            let segments = &view.snapshot.modules[module as usize].segments;
            segments
                .iter()
                .zip(first_mappings[module as usize]..)
                .find_map(|(&segment, id)| Some((id, Segment::vaddr_of(&[segment], place.offset)?)))
        });
        let (mapping_id, address) = mapped.unwrap_or((0, place.offset));
        let line = place.frames.iter().map(|frame| self.line(frame)).collect();
        self.location_count += 1;
        let id = self.location_count;
        self.unwritten.location.push(Location { id, mapping_id, address, line });
    }

    fn line(&mut self, frame: &Frame) -> Line {
        let unknown = Default::default();
        let source = frame.source.as_ref().unwrap_or(&unknown);
        let (system_name, filename) = (self.string(&frame.function), self.string(&source.file));
        let new_id = self.functions.len() as u64 + 1;
        let id = *self.functions.entry((system_name, filename, source.decl_line)).or_insert(new_id);
        if id == new_id {
            let (name, start_line) =
                (self.string(&demangle(&frame.function)), source.decl_line.into());
            self.unwritten.function.push(Function { id, name, system_name, filename, start_line });
        }
        Line { function_id: id, line: source.line.into(), column: source.column.into() }
    }

    fn label(&mut self, key: &str, text: &str) -> Label {
        Label { key: self.string(key), text: self.string(text) }
    }

    fn string(&mut self, text: &str) -> i64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        let index = self.strings.len() as i64;
        self.strings.insert(text.to_owned(), index);
        self.unwritten.string_table.push(text.to_owned());
        index
    }

    fn write_batch(&mut self) -> io::Result<()> {
        self.out.write_all(&std::mem::take(&mut self.unwritten).encode_to_vec())
    }
}

/// In the order of [`SAMPLE_TYPES`].
pub(super) fn values_of(stats: &ContextStats) -> [u64; 4] {
    [stats.mib.alloc_count, stats.mib.total_size, stats.live_count, stats.live_bytes]
}

pub(super) fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
