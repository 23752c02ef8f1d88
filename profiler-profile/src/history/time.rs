//! A time on the wall clock.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Whole milliseconds since the Unix epoch, so that a printed time names its snapshot exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Time(pub u64);

impl Time {
    pub const MAX: Self = Self(u64::MAX);

    pub fn now() -> Self {
        Self::of_unix_ns(crate::os::unix_ns())
    }

    pub fn of_unix_ns(ns: u64) -> Self {
        Self(ns / 1_000_000)
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// RFC 3339, in the local time zone.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = i64::try_from(self.0).ok().and_then(|it| Timestamp::from_millisecond(it).ok());
        let time = time.unwrap_or(Timestamp::MAX);
        write!(f, "{}", time.display_with_offset(TimeZone::system().to_offset(time)))
    }
}

/// The earliest and the latest.
pub fn range_of(times: impl Iterator<Item = Time> + Clone) -> Option<[Time; 2]> {
    Some([times.clone().min()?, times.max()?])
}

/// `at TIME`, or `between TIME and TIME`.
pub fn period([first, last]: [Time; 2]) -> String {
    if first == last { format!("at {first}") } else { format!("between {first} and {last}") }
}
