//! Reads JSON so that a missing member fails the test, and is never mistaken for a null.

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// Indexing this panics if the member is missing, whereas indexing a `Value` would return null.
pub type Object = Map<String, Value>;

/// For `deserialize_with` on a member that may be null but must be present. Without it, serde reads
/// a missing member as `None`.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    json: D,
) -> Result<Option<T>, D::Error> {
    Option::deserialize(json)
}
