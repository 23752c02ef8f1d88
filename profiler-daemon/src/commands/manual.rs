//! `memprofd completions`, and the manual pages that the package and the docs take from the help.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::CommandFactory;

use super::Cli;

#[derive(clap::Args)]
pub struct CompletionArguments {
    shell: clap_complete::Shell,
}

pub fn completions(arguments: CompletionArguments) {
    let out = &mut super::standard_output();
    clap_complete::generate(arguments.shell, &mut Cli::command(), "memprofd", out);
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Write man pages here, instead of printing Markdown
    folder: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut all = Cli::command().disable_help_subcommand(true);
    if let Some(folder) = arguments.folder {
        return Ok(clap_mangen::generate_to(all, folder)?);
    }
    let mut out = super::standard_output();
    writeln!(out, "# Command line\n\n<!-- Made by `memprofd manual`. -->\n")?;
    writeln!(out, "memprofd logs to standard error. Set `MEMPROFD_LOG=debug` for more detail.")?;
    all.build();
    for command in all.get_subcommands_mut().filter(|command| !command.is_hide_set()) {
        let help = command.render_help().to_string();
        let lines = Vec::from_iter(help.lines().map(str::trim_end));
        writeln!(out, "\n## {}\n\n```text\n{}\n```", command.get_name(), lines.join("\n"))?;
    }
    Ok(())
}
