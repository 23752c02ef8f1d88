//! The tables that the profiles of one request share. They hold only what some sample refers to.

use std::borrow::Cow;

use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value::Value};
use opentelemetry_proto::tonic::profiles::v1development::{
    Function, KeyValueAndUnit, Line, Location, Mapping, ProfilesDictionary, Stack, ValueType,
};
use prost::Message;
use rustc_hash::FxHashMap;

use crate::labels;
use crate::snapshot::{Frame, MergedContext, Place, Segment, View};
use crate::symbolize::demangle;

/// Pyroscope cuts a longer name short anyway.
const MAX_STRING_BYTES: usize = 65_535;

pub struct Dictionary<'a> {
    view: &'a View<'a>,
    strings: Table<String>,
    attributes: Table<KeyValueAndUnit>,
    mappings: Table<Mapping>,
    functions: Table<Function>,
    locations: Table<Location>,
    stacks: Table<Stack>,
    location_of_place: FxHashMap<usize, i32>,
}

/// Its first entry is the zero value, and no entry is there twice.
struct Table<T> {
    entries: Vec<T>,
    indices: FxHashMap<Vec<u8>, i32>,
    bytes: usize,
}

impl<T: Message + Default> Table<T> {
    fn new() -> Self {
        Self {
            entries: vec![T::default()],
            indices: [(Vec::new(), 0)].into_iter().collect(),
            bytes: 0,
        }
    }

    fn intern(&mut self, entry: T) -> i32 {
        *self.indices.entry(entry.encode_to_vec()).or_insert_with_key(|encoded| {
            self.bytes += encoded.len() + 4;
            self.entries.push(entry);
            self.entries.len() as i32 - 1
        })
    }
}

impl<'a> Dictionary<'a> {
    pub fn new(view: &'a View<'a>) -> Self {
        Self {
            view,
            strings: Table::new(),
            attributes: Table::new(),
            mappings: Table::new(),
            functions: Table::new(),
            locations: Table::new(),
            stacks: Table::new(),
            location_of_place: FxHashMap::default(),
        }
    }

    /// At least its encoded size.
    pub fn bytes(&self) -> usize {
        let Self { strings, attributes, mappings, functions, locations, stacks, .. } = self;
        strings.bytes
            + attributes.bytes
            + mappings.bytes
            + functions.bytes
            + locations.bytes
            + stacks.bytes
    }

    pub fn finish(self) -> ProfilesDictionary {
        ProfilesDictionary {
            mapping_table: self.mappings.entries,
            location_table: self.locations.entries,
            function_table: self.functions.entries,
            link_table: vec![Default::default()],
            string_table: self.strings.entries,
            attribute_table: self.attributes.entries,
            stack_table: self.stacks.entries,
        }
    }

    pub fn value_type(&mut self, (kind, unit): (&str, &str)) -> ValueType {
        ValueType { type_strindex: self.string(kind), unit_strindex: self.string(unit) }
    }

    pub fn attribute(&mut self, key: &str, value: Value) -> i32 {
        let (key_strindex, value) = (self.string(key), Some(AnyValue { value: Some(value) }));
        self.attributes.intern(KeyValueAndUnit { key_strindex, value, unit_strindex: 0 })
    }

    /// Once the tables hold `max_bytes`, the stack ends before its next new frame. The second value
    /// tells whether it is whole.
    pub fn stack(&mut self, context: &MergedContext, max_bytes: usize) -> (i32, bool) {
        let (view, mut location_indices) = (self.view, Vec::new());
        let is_whole = view.stack(context).all(|at| {
            let known = self.location_of_place.get(&at).copied();
            let index = known.or_else(|| self.location(&view.places[at], max_bytes));
            self.location_of_place.extend(index.map(|it| (at, it)));
            location_indices.extend(index);
            index.is_some()
        });
        (self.stacks.intern(Stack { location_indices }), is_whole)
    }

    fn location(&mut self, place: &Place, max_bytes: usize) -> Option<i32> {
        let lines = place.frames.iter().map(|it| (self.bytes() < max_bytes).then(|| self.line(it)));
        let lines = lines.collect::<Option<_>>()?;
        let is_python = place.frames.iter().flat_map(|it| &it.source).any(|it| it.is_python);
        let kind = Value::StringValue(if is_python { "cpython" } else { "native" }.into());
        let attribute_indices = vec![self.attribute("profile.frame.type", kind)];
        let unmapped = (0, if is_python { 0 } else { place.offset });
        let (mapping_index, address) = self.mapping(place).unwrap_or(unmapped);
        Some(self.locations.intern(Location { mapping_index, address, lines, attribute_indices }))
    }

    /// Also gives the place's address, which is that in the ELF file.
    fn mapping(&mut self, place: &Place) -> Option<(i32, u64)> {
        let module = self.view.module(place)?;
        let address_in = |&it: &Segment| Some((it, Segment::vaddr_of(&[it], place.offset)?));
        let (segment, address) = module.segments.iter().find_map(address_in)?;
        let build_id = (!module.build_id.is_empty()).then(|| {
            self.attribute(labels::BUILD_ID, Value::StringValue(hex::encode(&module.build_id)))
        });
        let mapping = Mapping {
            memory_start: segment.vaddr,
            memory_limit: segment.vaddr.saturating_add(segment.size),
            file_offset: segment.file_offset,
            filename_strindex: self.string(module.path.to_string_lossy()),
            attribute_indices: build_id.into_iter().collect(),
        };
        Some((self.mappings.intern(mapping), address))
    }

    fn line(&mut self, frame: &Frame) -> Line {
        let unknown = Default::default();
        let source = frame.source.as_ref().unwrap_or(&unknown);
        let function = Function {
            name_strindex: self.string(demangle(&frame.function)),
            system_name_strindex: self.string(&frame.function),
            filename_strindex: self.string(&source.file),
            start_line: source.decl_line.into(),
        };
        let function_index = self.functions.intern(function);
        Line { function_index, line: source.line.into(), column: source.column.into() }
    }

    fn string<'t>(&mut self, text: impl Into<Cow<'t, str>>) -> i32 {
        let mut text = text.into().into_owned();
        text.truncate(text.floor_char_boundary(MAX_STRING_BYTES));
        self.strings.intern(text)
    }
}
