//! What a process is a part of, under the names of OpenTelemetry's semantic conventions.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::terminal::wording::escaped;

pub type Labels = BTreeMap<String, String>;

pub const HOST: &str = "host.name";
pub const SERVICE: &str = "service.name";
pub const SERVICE_NAMESPACE: &str = "service.namespace";
pub const SERVICE_VERSION: &str = "service.version";
/// The conventions have no name for it. This is the one of the Collector's systemd receiver.
pub const UNIT: &str = "systemd.unit.name";
pub const CONTAINER_ID: &str = "container.id";
pub const CONTAINER: &str = "k8s.container.name";
pub const NAMESPACE: &str = "k8s.namespace.name";
pub const POD: &str = "k8s.pod.name";
pub const POD_UID: &str = "k8s.pod.uid";
pub const BUILD_ID: &str = "process.executable.build_id.gnu";

/// The keys that memprofd fills in by itself.
pub const BUILT_IN: [&str; 11] = [
    HOST,
    SERVICE,
    SERVICE_NAMESPACE,
    SERVICE_VERSION,
    UNIT,
    CONTAINER_ID,
    CONTAINER,
    NAMESPACE,
    POD,
    POD_UID,
    BUILD_ID,
];

/// The limit on a key and on a value.
pub const MAX_BYTES: usize = 255;

/// A key that Prometheus and Pyroscope take once its dots are underscores.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(pub String);

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let key = text.trim();
        let is_plain = key.starts_with(|it: char| it.is_ascii_alphabetic())
            && key.bytes().all(|it| it.is_ascii_alphanumeric() || b"._".contains(&it));
        match is_plain && key.len() <= MAX_BYTES {
            true => Ok(Self(key.into())),
            false => Err(format!(
                "a label's key is a letter, and then letters, digits, dots or underscores, up to \
                 {MAX_BYTES} in all"
            )),
        }
    }
}

impl Key {
    /// Its name as a label of a metric.
    pub fn with_underscores(&self) -> String {
        self.0.replace('.', "_")
    }
}

/// `KEY=VALUE`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label(pub Key, pub String);

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("write a label as KEY=VALUE")?;
        match value.trim() {
            value if (1..=MAX_BYTES).contains(&value.len()) => Ok(Self(key.parse()?, value.into())),
            _ => Err(format!("a label's value has from 1 to {MAX_BYTES} bytes")),
        }
    }
}

impl From<Label> for (String, String) {
    fn from(Label(key, value): Label) -> Self {
        (key.0, value)
    }
}

/// `KEY=GLOB`
#[derive(Clone, Debug)]
pub struct LabelRule(pub Key, glob::Pattern);

impl FromStr for LabelRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Label(key, glob) = text.parse()?;
        // It could never match, and so would silently select or exclude nothing.
        if let Some(meant) = BUILT_IN.iter().find(|it| it.replace('.', "_") == key.0) {
            return Err(format!("outside of metrics, this label is named {meant}"));
        }
        Ok(Self(key, glob::Pattern::new(&glob).map_err(|error| error.to_string())?))
    }
}

/// For each key in `rules`, whether one of its rules matches. A missing label matches none.
pub fn verdicts<'a>(rules: &'a [LabelRule], labels: &'a Labels) -> impl Iterator<Item = bool> {
    rules.iter().map(move |LabelRule(key, _)| {
        let mut globs = rules.iter().filter(|it| it.0 == *key).map(|it| &it.1);
        labels.get(&key.0).is_some_and(|value| globs.any(|it| it.matches(value)))
    })
}

/// Reads the form of `OTEL_RESOURCE_ATTRIBUTES`: pairs between commas, with percent-encoded values.
pub fn parse_attributes(text: &str) -> impl Iterator<Item = Result<Label, String>> {
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(|pair| {
        let decoded = percent_encoding::percent_decode_str(pair).decode_utf8_lossy();
        decoded.parse().map_err(|cause| format!("{pair:?}: {cause}"))
    })
}

/// Says where a process ran, if it was in a pod.
pub(crate) fn place_in_cluster(labels: &Labels) -> Option<String> {
    let [container, pod, namespace] =
        [CONTAINER, POD, NAMESPACE].map(|key| labels.get(key).map(|it| escaped(it)));
    Some(format!("in the container {} of the pod {}/{}", container?, namespace?, pod?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_of_one_key_are_alternatives_and_a_missing_label_matches_none() {
        let labels = Labels::from([(POD.into(), "web-1".into()), ("team".into(), "a".into())]);
        let matches = |rules: &[&str]| {
            let rules = Vec::from_iter(rules.iter().map(|it| it.parse().unwrap()));
            verdicts(&rules, &labels).all(|it| it)
        };
        assert!(matches(&["k8s.pod.name=db-*", "k8s.pod.name = web-*", "team=a"]));
        assert!(!matches(&["k8s.pod.name=web-*", "team=b"]));
        assert!(!matches(&["k8s.pod.name=web"]) && !matches(&["host.name=*"]));
        assert!("k8s_pod_name=x".parse::<LabelRule>().unwrap_err().contains(POD));
    }

    #[test]
    fn attributes_are_decoded_and_a_bad_one_spoils_no_other() {
        let pairs = Vec::from_iter(parse_attributes(" a.b = x%2Cy=z ,,no value,_c=1,d=,e=%ff,"));
        let good = pairs.iter().flatten().map(|it| (it.0.0.as_str(), it.1.as_str()));
        assert_eq!(Vec::from_iter(good), [("a.b", "x,y=z"), ("e", "\u{fffd}")]);
        assert_eq!(pairs.iter().filter(|it| it.is_err()).count(), 3);
    }
}
