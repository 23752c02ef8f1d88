//! Quantities as people type them, on the command line and in the configuration.

use std::time::Duration;

/// `90s`, `2 min`, `1h 30m`, or a bare number of seconds as in LLVM's options and systemd's.
pub fn duration(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string()),
        Err(_) => humantime::parse_duration(text.trim()).map_err(|error| error.to_string()),
    }
}

/// `512KiB`, `512 kB`, or `512k`, which is binary as in systemd and coreutils.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let is_bare_prefix = text.ends_with(|c: char| "kmgt".contains(c.to_ascii_lowercase()));
    let text = if is_bare_prefix { &format!("{text}iB") } else { text };
    text.parse::<bytesize::ByteSize>().map(|size| size.as_u64())
}

pub fn sample_size(text: &str) -> Result<u64, String> {
    Some(size(text)?)
        .filter(|&bytes| bytes <= 1 << 30)
        .ok_or_else(|| "it must be 1GiB at most".into())
}

/// Parses `1%` or `0.5 %` into a fraction. A bare number is refused, because it is ambiguous.
pub fn share(text: &str) -> Result<f64, String> {
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
    (percent.filter(|percent| (0.01..=100.0).contains(percent)).map(|percent: f64| percent / 100.0))
        .ok_or_else(|| "it must be from 0.01% to 100%, with the percent sign".into())
}

pub fn density(text: &str) -> Result<f64, String> {
    let density = text.trim().parse().ok().filter(|&it: &f64| it.is_finite() && it >= 0.0);
    density.ok_or_else(|| "it must be a number, 0 or more, such as 0.05".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_agree() {
        for text in ["90s", "90", " 90 s", "1m 30s", "1.5min"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["512k", "512K", "512KiB", "512 kib", "524288", "0.5M"] {
            assert_eq!(size(text), Ok(512 << 10), "{text}");
        }
        assert_eq!((share("1%"), share(" 1 %")), (Ok(0.01), Ok(0.01)));
        assert!(share("1").is_err() && share("0%").is_err());
        assert!(duration("-1").is_err() && size("big").is_err() && density("nan").is_err());
    }
}
