//! Members of JSON objects, with errors that name them.

use anyhow::{Context, Result};
use serde_json::Value;

pub trait Members {
    fn number(&self, name: &str) -> Result<f64>;
    fn text(&self, name: &str) -> Result<&str>;
    fn list(&self, name: &str) -> Result<&[Value]>;
    fn counts(&self, name: &str) -> Result<Vec<u64>>;
}

impl Members for Value {
    fn number(&self, name: &str) -> Result<f64> {
        self[name].as_f64().with_context(|| format!("no number `{name}` in the JSON"))
    }

    fn text(&self, name: &str) -> Result<&str> {
        self[name].as_str().with_context(|| format!("no string `{name}` in the JSON"))
    }

    fn list(&self, name: &str) -> Result<&[Value]> {
        Ok(self[name].as_array().with_context(|| format!("no list `{name}` in the JSON"))?)
    }

    fn counts(&self, name: &str) -> Result<Vec<u64>> {
        let counts: Option<_> = self.list(name)?.iter().map(Value::as_u64).collect();
        counts.with_context(|| format!("`{name}` in the JSON is no list of counts"))
    }
}
