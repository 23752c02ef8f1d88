//! Readable forms of C++ and Rust linkage names.

use std::borrow::Cow;
use std::fmt::{self, Write};

/// Back references let a short name expand exponentially.
const MAX_DEMANGLED_BYTES: usize = 64 << 10;

/// The name as its source spells it, or unchanged when it is not mangled.
pub fn demangle(name: &str) -> Cow<'_, str> {
    // Rust first: its legacy names are also valid C++ names, but end in a hash.
    rust(name).or_else(|| cpp(name)).map_or(name.into(), Cow::Owned)
}

fn rust(name: &str) -> Option<String> {
    // The demangler also accepts names without the underscore, which C functions may have.
    name.starts_with('_').then_some(())?;
    let mut text = Bounded::default();
    write!(text, "{:#}", rustc_demangle::try_demangle(name).ok()?).ok()?;
    Some(text.0)
}

fn cpp(name: &str) -> Option<String> {
    // Without this, a C function named `f` would read as the type `float`.
    name.starts_with("_Z").then_some(())?;
    let mut text = Bounded::default();
    let options = cpp_demangle::DemangleOptions::new().no_return_type();
    cpp_demangle::Symbol::new(name).ok()?.structured_demangle(&mut text, &options).ok()?;
    Some(text.0)
}

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpp_and_rust_names_are_demangled() {
        assert_eq!(demangle("_Z4makei"), "make(int)");
        assert_eq!(demangle("_ZN3app4grow17h0123456789abcdefE"), "app::grow");
        assert_eq!(demangle("_RNvCs1234_3app4grow"), "app::grow");
    }

    #[test]
    fn other_names_stay_as_they_are() {
        for name in ["main", "f", "i", "RC4", "_Z", "_Zbroken"] {
            assert_eq!(demangle(name), name);
        }
    }
}
