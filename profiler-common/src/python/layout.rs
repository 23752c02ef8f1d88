//! Where CPython keeps what is read, on 64-bit processors. A test compares these with its headers.

/// The numbers are offsets in bytes. They hold for every release of one minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Layout {
    /// In `_PyRuntime`: `_finalizing`, and `autoTSSkey`, the pthread key of each thread's state.
    pub finalizing: u16,
    pub state_key: u16,
    pub minor_version: u8,
    /// The size of `PyObject`, which is larger in a build without the GIL.
    pub object_header: u8,
    /// In `PyThreadState`: `thread_id`, and `cframe` before 3.13 or else `current_frame`.
    pub thread_id: u8,
    pub top: u8,
    /// Its `_status`, or 0 in 3.11, where a thread's key keeps the same state for as long as that lives.
    pub status: u8,
    /// In `_PyInterpreterFrame`: its code, `previous`, and `is_entry` in 3.11 or else `owner`.
    pub frame_code: u8,
    pub previous: u8,
    pub frame_kind: u8,
    /// In `PyCodeObject`: `co_firstlineno`, `_co_firsttraceable` and `co_code_adaptive`.
    pub first_line: u8,
    pub first_instruction: u8,
    pub bytecode: u8,
    /// `co_tlbc`, the threads' own copies of the bytecode, or 0 where there are none.
    pub bytecode_copies: u8,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`, after which the text follows.
    pub ascii_text: u8,
    pub other_text: u8,
    /// The position of `kind` among the bits of a string's state. `compact` and `ascii` follow it.
    pub string_kind_bit: u8,
}

const V11: Layout = Layout {
    finalizing: 24,
    state_key: 592,
    minor_version: 11,
    object_header: 16,
    thread_id: 152,
    top: 56,
    status: 0,
    frame_code: 32,
    previous: 48,
    frame_kind: 68,
    first_line: 72,
    first_instruction: 168,
    bytecode: 184,
    bytecode_copies: 0,
    ascii_text: 48,
    other_text: 72,
    string_kind_bit: 2,
};

const V12: Layout = Layout {
    state_key: 1544,
    minor_version: 12,
    thread_id: 136,
    status: 24,
    frame_code: 0,
    previous: 8,
    frame_kind: 70,
    first_line: 68,
    first_instruction: 176,
    bytecode: 192,
    ascii_text: 40,
    other_text: 56,
    ..V11
};

const V13: Layout = Layout {
    finalizing: 608,
    state_key: 2160,
    minor_version: 13,
    thread_id: 152,
    top: 72,
    status: 32,
    first_instruction: 184,
    bytecode: 200,
    ..V12
};

const V14: Layout = Layout {
    finalizing: 784,
    state_key: 2336,
    minor_version: 14,
    frame_kind: 74,
    first_instruction: 192,
    bytecode: 208,
    ..V13
};

const V13_FREE_THREADED: Layout = Layout {
    object_header: 32,
    first_line: 84,
    first_instruction: 200,
    bytecode: 216,
    ascii_text: 56,
    other_text: 72,
    ..V13
};

const V14_FREE_THREADED: Layout = Layout {
    finalizing: V14.finalizing,
    state_key: V14.state_key,
    minor_version: 14,
    frame_kind: 78,
    first_instruction: 208,
    bytecode: 232,
    bytecode_copies: 224,
    string_kind_bit: 8,
    ..V13_FREE_THREADED
};

pub static LAYOUTS: [Layout; 6] = [V11, V12, V13, V14, V13_FREE_THREADED, V14_FREE_THREADED];

impl Layout {
    /// The bit of a state's status that says that its thread's key holds it.
    pub const BOUND_TO_KEY: u8 = 8;

    /// In a frame: `prev_instr` or `instr_ptr`, and `tlbc_index`.
    pub const INSTRUCTION: u8 = 56;
    pub const BYTECODE_COPY: u8 = 72;

    /// These count from the end of an object's header. A code object has the first four.
    pub const CODE_VERSION: u8 = 76;
    pub const FILE: u8 = 96;
    pub const NAME: u8 = 112;
    pub const LINE_TABLE: u8 = 120;
    pub const STRING_STATE: u8 = 16;
    pub const BYTES: u8 = 16;
    pub const BASIC_SIZE: u8 = 16;

    /// Gives an index into [`LAYOUTS`], from `Py_Version` and the first words of `PyCode_Type`. Those
    /// hold the size of a code object, which tells the builds of one version apart.
    pub fn find(version: u64, code_type: &[u64; 8]) -> Option<usize> {
        // The layouts still change in alpha and beta releases.
        const RELEASE_CANDIDATE: u64 = 0xc;
        let is_stable = version >> 24 == 3 && version >> 4 & 0xf >= RELEASE_CANDIDATE;
        LAYOUTS.iter().position(|it| {
            let size = code_type.get(usize::from(it.object_header + Self::BASIC_SIZE) / 8);
            is_stable
                && (version >> 16) as u8 == it.minor_version
                && size == Some(&it.bytecode.into())
        })
    }
}
