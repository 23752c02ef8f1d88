//! Reads the alert rules and the dashboard of `prometheus/`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Turns the growing-heap alert's hours into seconds, and leaves its logic alone.
const HASTE: [(&str, &str); 4] = [
    ("[15m]", "[2s]"),
    ("offset 30m", "offset 4s"),
    ("for: 1h", "for: 8s"),
    ("16 * 1024 * 1024", "1024 * 1024"),
];

/// The values that Grafana would substitute for the dashboard's variables.
const VARIABLES: [(&str, &str); 3] =
    [("$__rate_interval", "1m"), ("$instance", ".*"), ("$exe", ".*")];

pub fn hastened(rules: &str) -> Result<String> {
    HASTE.iter().try_fold(rules.to_owned(), |rules, (slow, fast)| {
        ensure!(rules.contains(slow), "the alert rules no longer hold `{slow}`");
        Ok(rules.replace(slow, fast))
    })
}

/// The names of the daemon's metrics in any text.
pub fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("memprofd_") || word.starts_with("process_")).collect()
}

/// The PromQL of every panel and of every variable's list of values.
pub fn dashboard_queries(dashboard: &str) -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(dashboard)?;
    let mut queries = Vec::new();
    for panel in list(&dashboard["panels"])?.iter().filter(|panel| panel["type"] != "row") {
        for target in list(&panel["targets"])? {
            queries.push(target["expr"].as_str().context("a target has no query")?.to_owned());
        }
    }
    for variable in
        list(&dashboard["templating"]["list"])?.iter().filter(|it| it["type"] == "query")
    {
        let query = variable["query"].as_str().and_then(label_values_as_promql);
        queries.push(query.with_context(|| format!("no label_values in {variable}"))?);
    }
    let fill_in =
        |query| VARIABLES.iter().fold(query, |it: String, (name, value)| it.replace(name, value));
    Ok(queries.into_iter().map(fill_in).collect())
}

fn label_values_as_promql(query: &str) -> Option<String> {
    let (series, label) =
        query.strip_prefix("label_values(")?.strip_suffix(')')?.rsplit_once(", ")?;
    Some(format!("group by ({label}) ({series})"))
}

fn list(value: &Value) -> Result<&Vec<Value>> {
    value.as_array().with_context(|| format!("the dashboard has {value} where a list belongs"))
}
