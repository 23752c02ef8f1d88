//! Parses the allocation sites out of `llvm-profdata show --memory`, of raw and of indexed files.

use profiler_memprof::{Field, Frame, MemInfoBlock};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    pub frames: Vec<Frame>,
    pub mib: MemInfoBlock,
    pub histogram: Vec<u64>,
}

/// Each distinct site once, however many records list it.
pub fn sites(yaml: &str) -> Vec<Site> {
    let mut sites = Vec::new();
    for text in yaml.split("Callstack:").skip(1) {
        let site = parse_site(text.split("CallSites:").next().unwrap());
        if !sites.contains(&site) {
            sites.push(site);
        }
    }
    sites
}

fn parse_site(text: &str) -> Site {
    let (stack, statistics) = text.split_once("MemInfoBlock:").unwrap();
    let mut site = Site {
        frames: stack.split("Function:").skip(1).map(parse_frame).collect(),
        ..Site::default()
    };
    for &field in Field::ALL {
        site.mib.set(field, values(statistics, field.name()).next().unwrap_or(0));
    }
    site.histogram.extend(values(statistics, "AccessHistogramValues"));
    site
}

fn parse_frame(text: &str) -> Frame {
    let value = |key| values(text, key).next();
    Frame {
        guid: words(text).next().and_then(number).unwrap(),
        line_offset: value("LineOffset").unwrap() as u32,
        column: value("Column").unwrap() as u32,
        is_inline: value("Inline").or(value("IsInlineFrame")).unwrap() == 1,
    }
}

/// The numbers that follow `key:`.
fn values(text: &str, key: &str) -> impl Iterator<Item = u64> {
    words(text)
        .skip_while(move |word| word.strip_suffix(':') != Some(key))
        .skip(1)
        .map_while(number)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace().map(|word| word.trim_end_matches(','))
}

fn number(word: &str) -> Option<u64> {
    match word.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => word.parse().ok().or(word.parse::<bool>().ok().map(u64::from)),
    }
}
