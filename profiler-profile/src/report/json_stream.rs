//! Writes large JSON documents in pieces, so that no report is held in memory as a whole.

use std::io::{self, Write};

use serde::Serialize;

/// Builds a value that serializes as an object with these members, in this order.
///
/// Unlike `serde_json::json!`, it allocates nothing and does not sort the members.
macro_rules! object {
    ($($(#[$attribute:meta])* $name:ident: $value:expr),* $(,)?) => {{
        // Each member's name is also the name of its type parameter.
        #[allow(non_camel_case_types)]
        mod fields {
            #[derive(serde::Serialize)]
            pub struct Object<$($name),*> {
                $($(#[$attribute])* pub $name: $name),*
            }
        }
        fields::Object { $($name: $value),* }
    }};
}
pub(super) use object;

/// Writes `object` with its `unknown` members set to null, then starts a list named `member`.
pub fn open_list(
    out: &mut impl Write,
    object: &impl Serialize,
    unknown: &[&str],
    member: &str,
) -> io::Result<()> {
    let mut text = if unknown.is_empty() {
        serde_json::to_string(object)?
    } else {
        let mut object = serde_json::to_value(object)?;
        unknown.iter().for_each(|name| _ = object.get_mut(name).map(serde_json::Value::take));
        object.to_string()
    };
    text.pop();
    write!(out, "{text},\"{member}\":[")
}

pub fn close_list(out: &mut impl Write) -> io::Result<()> {
    out.write_all(b"]}")
}

/// Writes what precedes the element of a list at `index`.
pub fn separate(out: &mut impl Write, index: usize, space: &str) -> io::Result<()> {
    if index > 0 {
        out.write_all(b",")?;
    }
    out.write_all(space.as_bytes())
}
