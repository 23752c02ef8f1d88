//! Times as people type them.

use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use jiff::civil::{self, Date};
use jiff::fmt::{rfc2822, strtime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, Zoned};

use super::Time;

const FORMS: &str = "write it like 6h, 22:00, 'yesterday 22:00', 2027-01-31, '2027-01-31 22:00', \
                     2027-01-31T22:00:00Z or @1801432800";

impl FromStr for Time {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let time = parse(text, &Zoned::now())?.as_millisecond();
        Ok(Self(time.try_into().ok().context("it is before 1970")?))
    }
}

fn parse(text: &str, now: &Zoned) -> Result<Timestamp> {
    let text = text.trim();
    if let Some(seconds) = text.strip_prefix('@') {
        let time = format!("PT{seconds}S").parse().and_then(Timestamp::from_duration);
        return time.map_err(|_| anyhow!("@ takes the seconds since 1970, such as @1801432800"));
    }
    ensure!(
        text.parse::<f64>().is_err(),
        "a bare number is ambiguous: give it a unit, as in 6h, or an @ if it is a Unix time"
    );
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    if let Ok(time) = rfc2822::parse(text) {
        return Ok(time.timestamp());
    }
    let lowercase = text.to_lowercase();
    if lowercase == "now" {
        return Ok(now.timestamp());
    }
    // `22:00:00` would also read as a span.
    if let Some(span) = lowercase.parse::<Span>().ok().filter(|_| !text.contains(':')) {
        ensure!(!text.starts_with('+'), "it is in the future; leave out the + to count back");
        ensure!(!text.ends_with('M'), "M is ambiguous: write min or months");
        return Ok(now.checked_sub(span.abs())?.timestamp());
    }
    let mut words = Vec::from_iter(text.split_whitespace());
    // As `date` prints it.
    if let [_, month, day, clock, zone, year] = words[..]
        && year.parse::<u16>().is_ok()
    {
        words = vec![month, day, year, clock, zone];
    }
    let zone = words.last().and_then(|it| zone(it)).inspect(|_| _ = words.pop());
    let now = zone.map_or(now.clone(), |it| now.with_time_zone(it));
    let words = words.iter().map(|it| it.to_lowercase()).filter(|it| it != "at");
    on_calendar(&Vec::from_iter(words), &now)
}

fn zone(word: &str) -> Option<TimeZone> {
    let mut offsets = ["%z", "%:z"].into_iter().map(|form| strtime::parse(form, word).ok());
    match offsets.find_map(|it| it?.offset()) {
        Some(offset) => Some(TimeZone::fixed(offset)),
        None => TimeZone::get(word).ok(),
    }
}

/// A day, a time of day, or both in either order.
fn on_calendar(words: &[String], now: &Zoned) -> Result<Timestamp> {
    let text = words.join(" ");
    let splits = (1..words.len()).map(|at| (words[..at].join(" "), words[at..].join(" ")));
    let mut orders = splits.flat_map(|(one, other)| [(one.clone(), other.clone()), (other, one)]);
    let both = orders.find_map(|(one, other)| {
        let clock = clock(&other)?;
        // Today's weekday with a later time means last week's.
        let local = day(&one, now)?.to_datetime(clock);
        let earlier = (local > now.datetime()).then(|| day(&format!("last {one}"), now));
        Some(earlier.flatten().map_or(local, |it| it.to_datetime(clock)))
    });
    let local = if let Some(local) = both.or_else(|| text.parse().ok()) {
        local
    } else if let Some(day) = day(&text, now) {
        day.into()
    } else if let Some(clock) = clock(&text) {
        (if clock <= now.time() { now.date() } else { now.date().yesterday()? }).to_datetime(clock)
    } else if text.contains('/') {
        bail!("the order of day and month is ambiguous; {FORMS}");
    } else {
        bail!("it is not a time; {FORMS}");
    };
    let time = now.time_zone().to_ambiguous_timestamp(local);
    // Some zones change their clocks at midnight, and such a day still has a start.
    if local.time() == civil::Time::midnight() {
        return Ok(time.compatible()?);
    }
    time.unambiguous().map_err(|_| {
        anyhow!(
            "{local} is ambiguous, since the clocks were changed then; add an offset such as +01:00"
        )
    })
}

/// A weekday, or a date without a year, is the latest such day.
fn day(text: &str, now: &Zoned) -> Option<Date> {
    let today = now.date();
    let parsed = |forms: &[&str], text| forms.iter().find_map(|it| strtime::parse(it, text).ok());
    let weekday = |text| parsed(&["%A", "%a"], text)?.weekday();
    if text == "today" {
        Some(today)
    } else if text == "yesterday" {
        today.yesterday().ok()
    } else if let Some(weekday) = text.strip_prefix("last ").and_then(weekday) {
        today.nth_weekday(-1, weekday).ok()
    } else if let Some(weekday) = weekday(text) {
        today.tomorrow().ok()?.nth_weekday(-1, weekday).ok()
    } else if let Some(date) = parsed(&["%b %d", "%d %b", "%B %d", "%d %B"], text) {
        let in_year = |year| Date::new(year, date.month()?, date.day()?).ok();
        in_year(today.year()).filter(|it| *it <= today).or_else(|| in_year(today.year() - 1))
    } else {
        let forms = ["%Y-%m-%d", "%a %Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d %Y"];
        parsed(&forms, text)?.to_date().ok().filter(|it| it.year() >= 1000)
    }
}

fn clock(text: &str) -> Option<civil::Time> {
    let text = match text {
        "midnight" => "0:00",
        "noon" => "12:00",
        _ => text,
    };
    let forms = ["%H:%M", "%H:%M:%S%.f", "%I %p", "%I:%M %p", "%I:%M:%S %p"];
    forms.into_iter().find_map(|form| civil::Time::strptime(form, text).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It is Tuesday 2027-11-02, 09:30 in Berlin, whose clocks went back on the Sunday before.
    fn parsed(text: &str) -> Result<String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = civil::date(2027, 11, 2).at(9, 30, 0, 0).to_zoned(zone).unwrap();
        Ok(parse(text, &now)?.to_string())
    }

    #[test]
    fn the_usual_spellings_agree() {
        let spellings = [
            ("11-02T08:30:00", "now|NOW|0s|9:30"),
            ("11-02T02:30:00", "6h|6h ago|-6h|6 hours ago|5h 60m|360min|PT6H|03:30|3:30am"),
            ("11-02T07:00:00", "1.5h|90m|today 8:00|08:00:00|8 AM|7:00 UTC|tuesday 8am"),
            ("11-01T21:00:00", "22:00|10pm|yesterday 22:00|Yesterday at 10 pm|22:00 yesterday"),
            ("11-01T21:00:00", "2027-11-01 22:00|2027-11-01T22:00|2027-11-01T21:00:00Z"),
            ("11-01T21:00:00", "2027-11-01T16:00:00-05:00|2027-11-01 23:00 +0200|@1825102800"),
            ("11-01T21:00:00", "Nov 01 22:00:00|Mon 2027-11-01 21:00:00 UTC|monday 22:00"),
            ("11-01T21:00:00.25", "@1825102800.25|2027-11-01 22:00:00.25"),
            ("10-31T23:00:00", "yesterday|2027-11-01|2027/11/01|1 Nov 2027|mon|November 1"),
            ("10-26T07:30:00", "1w|7 days ago|last tuesday 9:30"),
            (
                "10-26T21:00:00",
                "tuesday 23:00|Tue Oct 26 21:00:00 UTC 2027|Tue, 26 Oct 2027 23:00:00 +0200",
            ),
            ("10-31T01:30:00", "2027-10-31 02:30 +01:00"),
        ];
        for (wanted, texts) in spellings {
            for text in texts.split('|') {
                assert_eq!(parsed(text).expect(text), format!("2027-{wanted}Z"), "{text}");
            }
        }
        assert_eq!(parsed("dec 24").unwrap(), "2026-12-23T23:00:00Z");
    }

    #[test]
    fn what_could_mean_two_times_or_none_is_refused() {
        for (texts, cause) in [
            ("6|2200|1825102800|01/02/2027|01/02/03|6M", "ambiguous"),
            ("2027-10-31 02:30|2027-03-28 02:30", "the clocks were changed"),
            ("|last night|25:00|2027-02-30|6 parsecs|yesterday 6h", "it is not a time; write"),
            ("+6h", "in the future"),
            ("@soon|@1825102800000000", "seconds since 1970"),
        ] {
            for text in texts.split('|') {
                let error = parsed(text).expect_err(text).to_string();
                assert!(error.contains(cause), "{text}: {error}");
            }
        }
    }
}
