//! The report as one page: its markup, style and script, and a block of JSON for each profile.

mod data;

use std::io::{self, Write};

pub use data::{Column, PageData};

const HEAD: &str = include_str!("page/head.html");
const MARKUP: &str = include_str!("page/body.html");
const STYLE: &str = include_str!("page/style.css");

/// Each module comes after the modules that it imports.
const MODULES: [&str; 7] = [
    include_str!("page/dom.js"),
    include_str!("page/wording.js"),
    include_str!("page/profile.js"),
    include_str!("page/flame.js"),
    include_str!("page/charts.js"),
    include_str!("page/table.js"),
    include_str!("page/main.js"),
];

pub struct Page<'a> {
    out: &'a mut dyn Write,
    titles: Vec<String>,
}

impl<'a> Page<'a> {
    pub fn new(out: &'a mut dyn Write) -> io::Result<Self> {
        write!(out, "{HEAD}<style>\n{STYLE}</style>\n{MARKUP}")?;
        Ok(Self { out, titles: Vec::new() })
    }

    /// The page parses a profile only when it is chosen.
    pub fn add(&mut self, profile: &PageData) -> io::Result<()> {
        write_data(self.out, &format!("profile-{}", self.titles.len()), profile)?;
        self.titles.push(profile.title.clone());
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        write_data(self.out, "titles", &self.titles)?;
        writeln!(self.out, "<script type=\"module\">")?;
        // The modules are concatenated into one scope, so their imports are dropped.
        let lines = MODULES.iter().flat_map(|module| module.lines());
        for line in lines.filter(|line| !line.starts_with("import ")) {
            writeln!(self.out, "{line}")?;
        }
        writeln!(self.out, "</script>")
    }
}

fn write_data(out: &mut dyn Write, id: &str, data: &impl serde::Serialize) -> io::Result<()> {
    // Only a `<` could end the element, or open a comment in it.
    let json = serde_json::to_string(data)?.replace('<', "\\u003c");
    writeln!(out, "<script type=\"application/json\" id=\"{id}\">{json}</script>")
}
