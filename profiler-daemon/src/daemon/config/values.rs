//! Setting values that are parsed the same way from a flag and from the file.

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::time::Duration;

use profiler_profile::snapshot::{MAX_TICK_HZ, WrapperNames};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::units;

macro_rules! values {
    ($($name:ident($inner:ty) = $parse:expr;)*) => {$(
        #[derive(Clone, Debug)]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let parse: fn(&str) -> Result<$inner, String> = $parse;
                parse(text).map(Self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                parse_value(toml::Value::deserialize(from)?)
            }
        }
    )*};
}

values! {
    Time(Duration) = units::duration;
    Interval(Duration) = |text| within(units::duration(text)?, Duration::from_millis(100), Duration::from_hours(24));
    Size(u64) = units::size;
    SampleSize(u64) = units::sample_size;
    Share(f64) = units::share;
    Density(f64) = units::density;
    Hertz(u32) = |text| within(parsed(text)?, 0, MAX_TICK_HZ);
    Links(usize) = |text| within(parsed(text)?, 1, 1024);
    Version(u32) = parsed;
    FunctionName(String) = |text| Ok(WrapperNames::parse(text)?);
    Address(std::net::SocketAddr) = |text| {
        text.replacen("localhost:", "127.0.0.1:", 1).parse().map_err(|_| "it must be an address and a port, such as 127.0.0.1:9477".into())
    };
}

pub fn parsed<T: FromStr<Err: ToString>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

fn within<T: PartialOrd + Debug>(value: T, min: T, max: T) -> Result<T, String> {
    match min <= value && value <= max {
        true => Ok(value),
        false => Err(format!("it must be from {min:?} to {max:?}")),
    }
}

/// Parses a value of the file as if it were a flag's text, so a number may be quoted or not.
fn parse_value<T: FromStr<Err: Display>, E: Error>(value: toml::Value) -> Result<T, E> {
    let text = match value {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => number.to_string(),
        other => {
            return Err(E::custom(format!("expected text or a number, not {}", other.type_str())));
        }
    };
    text.parse().map_err(|cause| E::custom(format!("bad value {text:?}: {cause}")))
}

/// Reads a list. A single value is read as a list of one.
pub fn list<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::Array(values) => values.into_iter().map(parse_value).collect(),
        value => Ok(vec![parse_value(value)?]),
    }
}

/// Reads a list of `KEY=VALUE`, or a table. TOML takes the dots of a bare key for nested tables.
pub fn pairs<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    let texts = pair_texts::<D::Error>(None, toml::Value::deserialize(from)?)?;
    texts.into_iter().map(|text| parse_value(text.into())).collect()
}

fn pair_texts<E: Error>(key: Option<&str>, value: toml::Value) -> Result<Vec<String>, E> {
    let lists: Result<Vec<_>, E> = match value {
        toml::Value::Array(values) if values.iter().any(toml::Value::is_table) => {
            Err(E::custom("write a list of \"KEY=VALUE\", or one table"))
        }
        toml::Value::Array(values) => values.into_iter().map(|it| pair_texts(key, it)).collect(),
        toml::Value::Table(table) => (table.into_iter())
            .map(|(last, it)| {
                pair_texts(Some(&key.map_or(last.clone(), |key| format!("{key}.{last}"))), it)
            })
            .collect(),
        // 1.10 would become 1.1.
        toml::Value::Float(_) => Err(E::custom("a value with a dot must be quoted")),
        toml::Value::Boolean(it) => return pair_texts(key, it.to_string().into()),
        value => {
            let text: String = parse_value(value)?;
            return Ok(vec![key.map_or(text.clone(), |key| format!("{key}={text}"))]);
        }
    };
    Ok(lists?.concat())
}
