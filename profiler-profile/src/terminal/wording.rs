//! Numbers, names and paths as a terminal shows them.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A longer function name loses its template arguments, and is then truncated if necessary.
const MAX_NAME_CHARS: usize = 100;

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

/// `1,234,567`
pub fn number(value: u64) -> String {
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

/// `1 block`, `2 blocks`
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

pub fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        share if share < 0.05 && part > 0 => "<0.1%".to_owned(),
        share => format!("{share:.1}%"),
    }
}

pub fn duration(microseconds: f64) -> String {
    let units = [(3600e6, "h"), (60e6, "min"), (1e6, "s"), (1e3, "ms")];
    match units.into_iter().find(|&(size, _)| microseconds >= size) {
        Some((size, unit)) => format!("{:.1} {unit}", microseconds / size),
        None => format!("{microseconds:.0} µs"),
    }
}

/// Escapes text from a target, so that it cannot control the terminal or reorder the line.
pub fn escaped(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

pub fn path(path: &Path) -> String {
    escaped(&path.to_string_lossy())
}

/// A path as one argument of a shell command.
pub(crate) fn shell_word(path: &Path) -> String {
    let mut raw = path.as_os_str().as_bytes().to_vec();
    if raw.starts_with(b"-") {
        raw.splice(..0, *b"./");
    }
    // shlex would pass control characters and invalid UTF-8 to the terminal, so those are escaped.
    let printable = str::from_utf8(&raw).ok().filter(|text| escaped(text) == *text);
    let quoted = printable.and_then(|text| shlex::try_quote(text).ok());
    quoted.map_or_else(|| format!("$'{}'", raw.escape_ascii()), String::from)
}

/// A source path without the `bin/../lib` detours that compilers record.
pub(crate) fn file(recorded: &str) -> String {
    let mut parts = Vec::new();
    for part in recorded.split('/').filter(|&part| part != ".") {
        if part == ".." && parts.last().is_some_and(|last| !["", ".."].contains(last)) {
            parts.pop();
        } else {
            parts.push(part);
        }
    }
    escaped(&parts.join("/"))
}

pub fn shortened(name: &str) -> String {
    let name = name.replace("std::__cxx11::", "std::").replace("[abi:cxx11]", "");
    let name =
        name.replace("basic_string<char, std::char_traits<char>, std::allocator<char> >", "string");
    if name.chars().count() <= MAX_NAME_CHARS {
        return name;
    }
    let mut short = String::new();
    let (mut depth, mut previous) = (0, ' ');
    for c in name.chars() {
        // These are not template brackets: Rust's `<T as Trait>`, `operator<`, and the `>` of `->`.
        let follows_name = previous.is_alphanumeric() && !short.ends_with("operator");
        match c {
            '<' if depth > 0 => depth += 1,
            '<' if follows_name => {
                short.push_str("<…>");
                depth = 1;
            }
            '>' if depth > 0 && previous != '-' => depth -= 1,
            _ if depth == 0 => short.push(c),
            _ => {}
        }
        previous = c;
    }
    if let Some((end, _)) = short.char_indices().nth(MAX_NAME_CHARS) {
        short.replace_range(end.., "…");
    }
    short
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::process::Command;

    use super::*;

    #[test]
    fn numbers_have_readable_units() {
        assert_eq!(number(1_002_030), "1,002,030");
        assert_eq!(duration(12_500.0), "12.5 ms");
        assert_eq!(percent(1, 1_000_000), "<0.1%");
    }

    #[test]
    fn long_names_lose_their_template_arguments() {
        let name = format!("std::map<{}<int> >::operator<(Key<int>)", "T".repeat(100));
        assert_eq!(shortened(&name), "std::map<…>::operator<(Key<…>)");
        assert_eq!(shortened("std::vector<int>::grow()"), "std::vector<int>::grow()");
        let string =
            "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";
        assert_eq!(shortened(&format!("f[abi:cxx11]({string})")), "f(std::string)");
    }

    #[test]
    fn a_shell_reads_back_every_quoted_path() {
        for raw in [&b"/plain/a.out"[..], b"a b", b"it's $HOME", b"new\nline\x1b", b"\xff'\\"] {
            let word = shell_word(Path::new(OsStr::from_bytes(raw)));
            let script = format!("printf %s {word}");
            assert_eq!(Command::new("bash").args(["-c", &script]).output().unwrap().stdout, raw);
        }
    }
}
