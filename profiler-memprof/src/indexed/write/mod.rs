//! The indexed writer. It plans every offset first, so the file goes out in one pass.

mod container;
mod hashed;
mod linear;
mod plan;
mod radix;
mod records;
mod table;
mod yaml;

use std::io::{self, Write};

use self::hashed::HashedSection;
use self::linear::LinearSection;
use self::plan::Plan;
pub use self::yaml::write_yaml;
use super::{Format, Profile, Version};
use crate::wire::Output;

/// Writes `profile` through a buffer of its own. The order of its contexts does not affect the bytes.
///
/// Fails with `InvalidInput`, before writing, on a profile too large for the format.
pub fn write(profile: &Profile, format: &Format, sink: impl Write) -> io::Result<()> {
    let plan = Plan::new(profile, format.early_inline_depth);
    match format.version {
        Version::V2 => container::write(profile, format, &HashedSection::new(&plan, format)?, sink),
        Version::V3 | Version::V4 => {
            container::write(profile, format, &LinearSection::new(&plan, format)?, sink)
        }
    }
}

/// A MemProf section, laid out from [`container::MEMPROF_AT`].
trait Section {
    /// The file offset just past it.
    fn end(&self) -> u64;

    fn write(&self, out: &mut Output<impl Write>) -> io::Result<()>;
}
