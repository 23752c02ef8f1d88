//! Makes OTLP export requests from snapshots, inside the default limits of Pyroscope.

mod deltas;
mod dictionary;
#[cfg(test)]
mod tests;

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::profiles::v1development::{
    Profile, ResourceProfiles, Sample, ScopeProfiles,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use super::pprof::{PERIOD_TYPE, SAMPLE_TYPES, signed, values_of};
use crate::file::file_name;
use crate::report::Margins;
use crate::snapshot::{MergedContext, ProcessInfo, Snapshot, Truncation, View};
pub use deltas::Deltas;
use dictionary::Dictionary;

/// Pyroscope takes 30 labels, of which it and memprofd may fill 20.
pub const MAX_USER_LABELS: usize = 10;
const MAX_SAMPLES: usize = 16_000;

/// A request takes no further stack once it is this large, and no further frame at the second
/// limit. Pyroscope refuses over 2 MiB at once, and its own form of a profile is a little larger.
const FULL_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 3 << 19;

const MILLISECOND: u64 = 1_000_000;
const MINUTE: u64 = 60_000 * MILLISECOND;
/// A snapshot's own time counts from the attach, so it misses steps of the clock.
const MAX_CLOCK_LAG_NS: u64 = 5 * MINUTE;
/// An idle process has no snapshots, and Pyroscope refuses a profile that began an hour ago.
const MAX_SPAN_NS: u64 = 30 * MINUTE;

/// An encoded `ExportProfilesServiceRequest`.
pub struct Request {
    pub body: Vec<u8>,
    pub profiles: u64,
    /// The earliest time of its profiles.
    pub unix_ns: u64,
}

/// Gives `send` the requests for one snapshot: its live heap, and what it has allocated since the
/// last call. `now_ns` counts from the Unix epoch.
pub fn requests(
    mut snapshot: Snapshot,
    sent: &mut Deltas,
    now_ns: u64,
    mut send: impl FnMut(Request),
) {
    let margins = Margins::of_totals(&snapshot);
    let span_ns = sent.subtract_sent(&mut snapshot).min(MAX_SPAN_NS);
    let taken_ns = snapshot.capture.taken_unix_ns();
    let mut end_ns = taken_ns.clamp(now_ns.saturating_sub(MAX_CLOCK_LAG_NS), now_ns);
    snapshot.contexts.retain(|it| values_of(&it.stats) != [0; 4]);
    let view = View::new(&snapshot);
    let mut contexts = view.contexts.iter().peekable();
    for index in 0.. {
        let mut part = Part::new(&view);
        while let Some(context) = contexts.next_if(|_| part.has_room()) {
            part.add(context);
        }
        send(part.finish(end_ns, span_ns, margins, index == 0));
        if contexts.peek().is_none() {
            break;
        }
        // Pyroscope takes profiles of one series and one millisecond for copies of each other.
        end_ns += MILLISECOND;
    }
}

/// As many of a snapshot's contexts as fit into one request.
struct Part<'a> {
    snapshot: &'a Snapshot,
    dictionary: Dictionary<'a>,
    /// In the order of [`SAMPLE_TYPES`].
    samples: [Vec<Sample>; 4],
    sample_bytes: usize,
}

fn is_level(sample_type: usize) -> bool {
    SAMPLE_TYPES[sample_type].0.starts_with("inuse")
}

fn text(value: &str) -> Value {
    Value::StringValue(value.into())
}

impl<'a> Part<'a> {
    fn new(view: &'a View<'a>) -> Self {
        let (snapshot, dictionary) = (view.snapshot, Dictionary::new(view));
        Self { snapshot, dictionary, samples: Default::default(), sample_bytes: 0 }
    }

    fn has_room(&self) -> bool {
        self.dictionary.bytes() + self.sample_bytes < FULL_BYTES
            && self.samples.iter().all(|it| it.len() < MAX_SAMPLES)
    }

    fn add(&mut self, context: &MergedContext) {
        let (stack_index, is_whole) = self.dictionary.stack(context, MAX_BYTES - self.sample_bytes);
        let cut = context.truncation().or((!is_whole).then_some(Truncation::TooManyFrames));
        let cut = cut.map(|it| self.dictionary.attribute("memprofd.cut", text(it.name())));
        for (kind, value) in
            values_of(context.stats()).into_iter().enumerate().filter(|it| it.1 > 0)
        {
            // It is on each sample because Pyroscope drops the attributes of a profile.
            let basis = self.dictionary.attribute("memprofd.basis", text(self.basis(kind)));
            let sample = Sample {
                stack_index,
                attribute_indices: [basis].into_iter().chain(cut).collect(),
                values: vec![signed(value)],
                ..Sample::default()
            };
            self.sample_bytes += sample.encoded_len() + 2;
            self.samples[kind].push(sample);
        }
    }

    fn basis(&self, sample_type: usize) -> &'static str {
        // The live heap is not filled in for the gaps, as the allocations are.
        match is_level(sample_type) && self.snapshot.capture.coverage.unprobed_ns > 0 {
            true => "lower_bound",
            false => self.snapshot.basis(),
        }
    }

    /// The first part has the levels even without a sample, to tell of a heap that is empty now.
    fn finish(
        mut self,
        end_ns: u64,
        span_ns: u64,
        margins: Option<Margins>,
        is_first: bool,
    ) -> Request {
        let (Snapshot { process, capture, losses, .. }, mut profiles) = (self.snapshot, Vec::new());
        let samples = std::mem::take(&mut self.samples).into_iter().enumerate();
        for (kind, samples) in samples.filter(|it| !it.1.is_empty() || (is_first && is_level(it.0)))
        {
            let (basis, coverage) = (self.basis(kind), capture.coverage);
            let margin = margins.and_then(|it| {
                [Some(it.alloc_count), Some(it.alloc_bytes), None, it.live_bytes][kind]
            });
            let margin_key =
                if is_level(kind) { "memprofd.margin" } else { "memprofd.margin_of_total" };
            let attributes = [
                ("memprofd.basis", text(basis)),
                ("memprofd.mode", text(coverage.mode())),
                ("memprofd.source", text(coverage.source_name())),
                ("memprofd.ending", text(capture.ending.name())),
                ("memprofd.coverage", Value::DoubleValue(coverage.share_of(capture.duration_ns))),
                ("memprofd.sample_bytes", Value::IntValue(signed(coverage.sample_bytes))),
                ("memprofd.lost_events", Value::IntValue(signed(losses.total()))),
                (
                    "memprofd.started_unix_ms",
                    Value::IntValue(signed(capture.started_unix_ns / MILLISECOND)),
                ),
            ];
            let attributes = attributes
                .into_iter()
                .chain(margin.map(|it| (margin_key, Value::IntValue(signed(it)))));
            let duration_nano = if is_level(kind) { 0 } else { span_ns };
            let dictionary = &mut self.dictionary;
            profiles.push(Profile {
                sample_type: Some(dictionary.value_type(SAMPLE_TYPES[kind])),
                samples,
                time_unix_nano: end_ns.saturating_sub(duration_nano),
                duration_nano,
                period_type: Some(dictionary.value_type(PERIOD_TYPE)),
                // The values are not to be scaled, since estimates are so already.
                period: 1,
                profile_id: profile_id(self.snapshot, kind, end_ns),
                attribute_indices: attributes
                    .map(|(key, it)| dictionary.attribute(key, it))
                    .collect(),
                ..Profile::default()
            });
        }
        let unix_ns = profiles.iter().map(|it| it.time_unix_nano).min().unwrap_or(end_ns);
        let (count, version) = (profiles.len() as u64, env!("CARGO_PKG_VERSION").into());
        let scope = InstrumentationScope { name: "memprofd".into(), version, ..Default::default() };
        let scope = ScopeProfiles { scope: Some(scope), profiles, ..Default::default() };
        let request = ExportProfilesServiceRequest {
            resource_profiles: vec![ResourceProfiles {
                resource: Some(resource(process)),
                scope_profiles: vec![scope],
                ..Default::default()
            }],
            dictionary: Some(self.dictionary.finish()),
        };
        Request { body: request.encode_to_vec(), profiles: count, unix_ns }
    }
}

/// A receiver can tell by it that a retry repeats what it has.
fn profile_id(snapshot: &Snapshot, sample_type: usize, end_ns: u64) -> Vec<u8> {
    let (ProcessInfo { boot_id, pid, .. }, capture) = (&snapshot.process, &snapshot.capture);
    let identity =
        (boot_id, pid, capture.started_unix_ns, capture.duration_ns, end_ns, sample_type);
    blake3::hash(format!("{identity:?}").as_bytes()).as_bytes()[..16].into()
}

fn resource(process: &ProcessInfo) -> Resource {
    let path = process.exe.to_string_lossy();
    // Pyroscope makes a label of each string, and takes 2,048 bytes for one.
    let of_process = [
        ("process.pid", Value::IntValue(process.pid.into())),
        ("process.executable.name", text(&file_name(&process.exe))),
        ("process.executable.path", text(&path[..path.floor_char_boundary(2048)])),
    ];
    let of_process = of_process.into_iter().filter(|it| !process.labels.contains_key(it.0));
    let labels = process.labels.iter().map(|(key, value)| (key.as_str(), text(value)));
    let pair = |(key, value): (&str, _)| KeyValue {
        key: key.into(),
        value: Some(AnyValue { value: Some(value) }),
        key_strindex: 0,
    };
    Resource { attributes: labels.chain(of_process).map(pair).collect(), ..Default::default() }
}
