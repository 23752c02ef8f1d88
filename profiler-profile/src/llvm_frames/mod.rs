//! Converts between a snapshot's frames and the frames that clang matches on.

mod clang_name;

use profiler_memprof::Frame as LlvmFrame;

use crate::snapshot::{Frame, SourcePosition};
use clang_name::clang_name;

/// The name of the frame that ends a context made by folding others.
const FOLDED: &str = "(folded callers)";

/// Converts the frames of one machine call. Like `llvm-profdata`, it gives none without DWARF, and so
/// none for Python.
pub fn llvm_frames(frames: &[Frame]) -> Vec<LlvmFrame> {
    let converted = frames.iter().enumerate().map(|(index, frame)| {
        let at = frame.source.as_ref().filter(|it| !it.is_python)?;
        let is_inline = index + 1 < frames.len();
        if at.line == 0
            && let Some(known) = coordinates(&frame.function)
        {
            return Some(LlvmFrame { is_inline, ..known });
        }
        // clang ignores a function's columns when all are 0.
        let column = if at.from_gcc { 0 } else { at.column };
        let name = clang_name(&frame.function, at.from_gcc);
        Some(LlvmFrame::new(&name, at.decl_line, at.line, column, is_inline))
    });
    converted.collect::<Option<_>>().unwrap_or_default()
}

/// A frame that could not be symbolized. Its function name is `0xGUID+LINES:COLUMN`.
pub fn unsymbolized_frame(frame: LlvmFrame) -> Frame {
    let function = match frame {
        LlvmFrame::FOLDED => FOLDED.to_owned(),
        _ => format!("{:#018x}+{}:{}", frame.guid, frame.line_offset, frame.column),
    };
    Frame { function, source: Some(SourcePosition::default()) }
}

fn coordinates(name: &str) -> Option<LlvmFrame> {
    if name == FOLDED {
        return Some(LlvmFrame::FOLDED);
    }
    let (guid, position) = name.strip_prefix("0x")?.split_once('+')?;
    let (line_offset, column) = position.split_once(':')?;
    Some(LlvmFrame {
        guid: u64::from_str_radix(guid, 16).ok()?,
        line_offset: line_offset.parse().ok()?,
        column: column.parse().ok()?,
        is_inline: false,
    })
}
