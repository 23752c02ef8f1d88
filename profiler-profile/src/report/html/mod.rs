//! The report as one page: its markup, style and script, and a block of JSON for each profile.

mod data;
mod history;
mod memory;
mod strip;

use std::io::{self, Write};

pub use data::{Column, PageData};
pub use history::Timelines;

const HEAD: &str = include_str!("page/head.html");
const MARKUP: &str = include_str!("page/body.html");
const STYLE: &str = include_str!("page/style.css");

/// Each module comes after the modules that it imports.
const MODULES: [&str; 15] = [
    include_str!("page/dom.js"),
    include_str!("page/wording.js"),
    include_str!("page/link.js"),
    include_str!("page/profile.js"),
    include_str!("page/flame.js"),
    include_str!("page/plot.js"),
    include_str!("page/memory.js"),
    include_str!("page/history.js"),
    include_str!("page/charts.js"),
    include_str!("page/strip.js"),
    include_str!("page/context.js"),
    include_str!("page/leaks.js"),
    include_str!("page/table.js"),
    include_str!("page/view.js"),
    include_str!("page/main.js"),
];

pub struct Page<'a> {
    out: &'a mut dyn Write,
    processes: Vec<Process>,
}

/// An entry of the page's menu.
#[derive(serde::Serialize)]
struct Process {
    id: String,
    title: String,
}

impl<'a> Page<'a> {
    pub fn new(out: &'a mut dyn Write) -> io::Result<Self> {
        write!(out, "{HEAD}<style>\n{STYLE}</style>\n{MARKUP}")?;
        Ok(Self { out, processes: Vec::new() })
    }

    /// The page parses a profile only when it is chosen.
    pub fn add(&mut self, profile: &PageData) -> io::Result<()> {
        write_data(self.out, &format!("profile-{}", self.processes.len()), profile)?;
        // Imported files and the processes of different hosts may share an id.
        let mut id = profile.id.clone();
        for number in 2.. {
            if self.processes.iter().all(|it| it.id != id) {
                break;
            }
            id = format!("{}.{number}", profile.id);
        }
        self.processes.push(Process { id, title: profile.title.clone() });
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        write_data(self.out, "processes", &self.processes)?;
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
