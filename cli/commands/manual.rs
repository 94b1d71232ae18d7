//! The commands that describe cenote itself, and the examples in every command's help.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cenote_store::CryptoProvider;
use clap::{Args, CommandFactory, Subcommand};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::Cli;
use crate::failure::{About, Exit, Failure, Result};
use crate::{dialect, output, zfs};

/// A command's help shows every line that runs it.
const EXAMPLES: &str = include_str!("../examples.txt");

#[derive(Subcommand)]
pub enum Command {
    /// Print a script that completes commands and options in a shell
    Completions { shell: Shell },
    /// Print a manual page in roff, or write them all to a directory
    Man {
        /// The command to describe [default: cenote itself]
        command: Vec<String>,
        /// Write its page, and those of all the commands beneath it, to this directory
        #[arg(long)]
        dir: Option<PathBuf>,
    },
    /// Print the version
    Version(Version),
}

#[derive(Args)]
pub struct Version {
    /// Also name the cryptographic module that serves fips=on
    #[arg(short, long)]
    verbose: bool,
    /// Print JSON
    #[arg(short, long, conflicts_with = "verbose", hide = !dialect::is_zfs())]
    json: bool,
}

impl Command {
    pub fn run(self) -> Result {
        let mut text = Vec::new();
        match self {
            Self::Completions { shell } => {
                clap_complete::generate(shell, &mut definition(), "cenote", &mut text)
            }
            Self::Version(Version { verbose, json }) => {
                text = match dialect::is_zfs() {
                    true => zfs::version::text(json),
                    false if json => {
                        return Err(Failure::new(Exit::Usage, "-j applies only to zfs and zpool"));
                    }
                    false => definition().render_version(),
                }
                .into();
                if verbose {
                    let CryptoProvider { name, certificate, .. } = CryptoProvider::current();
                    let certificate = certificate.map_or("none".into(), |number| number.to_string());
                    writeln!(text, "cryptographic module: {name}\nFIPS 140-3 certificate: {certificate}")?;
                }
            }
            Self::Man { command: words, dir } => {
                let mut root = definition().disable_help_subcommand(true);
                root.build();
                let command = words.iter().try_fold(&root, |parent, word| parent.find_subcommand(word));
                let command = command.ok_or_else(|| {
                    Failure::new(Exit::Usage, "no such command").about("describe", words.join(" "))
                })?;
                match dir {
                    Some(directory) => write_pages(command, &directory)?,
                    None => render_page(command, &mut text)?,
                }
            }
        }
        Ok(io::stdout().write_all(&text)?)
    }
}

/// The command line with its examples, which only help needs.
pub fn definition() -> clap::Command {
    with_examples(Cli::command(), "cenote")
}

fn with_examples(mut command: clap::Command, path: &str) -> clap::Command {
    if command.has_subcommands() {
        return command.mut_subcommands(|child| {
            let path = format!("{path} {}", child.get_name());
            with_examples(child, &path)
        });
    }
    let short_path = path.replace(" dataset", "");
    let lines = EXAMPLES.lines().filter(|line| format!("{line} ").contains(&format!("{short_path} ")));
    let lines = lines.map(|line| format!("\n  {}", line.replace(&short_path, path)));
    let examples = format!("Examples:{}", lines.collect::<String>());
    if let Some(text) = command.get_after_long_help().map(|text| text.to_string()) {
        command = command.after_long_help(format!("{}\n\n{examples}", text.trim_end()));
    }
    let text = command.get_after_help().map(|text| format!("{text}\n\n")).unwrap_or_default();
    command.after_help(text + &examples)
}

fn write_pages(command: &clap::Command, directory: &Path) -> Result {
    output::create_directory(directory).about("create", directory.display())?;
    let (file, mut page) = (directory.join(Man::new(command.clone()).get_filename()), Vec::new());
    render_page(command, &mut page)?;
    output::replace(&file, &page).about("write", file.display())?;
    command.get_subcommands().try_for_each(|child| write_pages(child, directory))
}

fn render_page(command: &clap::Command, out: &mut Vec<u8>) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("cenote ", env!("CARGO_PKG_VERSION")));
    man.render_title(out)?;
    man.render_name_section(out)?;
    // clap_mangen's own synopsis leaves out the options' values.
    let usage = command.clone().render_usage().to_string();
    Roff::new()
        .control("SH", ["SYNOPSIS"])
        .text([roman(usage.trim_start_matches("Usage: "))])
        .to_writer(out)?;
    man.render_options_section(out)?;
    if command.has_subcommands() {
        man.render_subcommands_section(out)?;
    }

    // clap_mangen would run the lines of tables and examples together.
    let ending = command.get_after_long_help().or(command.get_after_help()).map(ToString::to_string);
    let mut roff = Roff::new();
    for paragraph in ending.iter().flat_map(|ending| ending.split("\n\n")) {
        if let Some((heading, lines)) = paragraph.split_once(":\n") {
            roff.control("SH", [heading.to_uppercase().as_str()]).control("nf", []);
            for line in lines.lines() {
                roff.text([roman(line.strip_prefix("  ").unwrap_or(line))]);
            }
            roff.control("fi", []);
        } else {
            roff.control("SH", ["NOTES"]).text([roman(paragraph)]);
        }
    }
    roff.to_writer(out)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn visit(command: &clap::Command, path: &str, check: &impl Fn(&clap::Command, &str)) {
        check(command, path);
        command
            .get_subcommands()
            .for_each(|child| visit(child, &format!("{path} {}", child.get_name()), check));
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        visit(&definition(), "cenote", &|command, path| {
            if command.has_subcommands() && path != "cenote" {
                return;
            }
            let help = command.get_after_long_help().or(command.get_after_help()).expect(path).to_string();
            let examples = help.split_once("Examples:\n").expect(path).1.split("\n\n").next().unwrap();
            assert!(examples.contains(path), "{path} has no example");
            for stage in examples.lines().flat_map(|line| line.split(" # ").next().unwrap().split('|')) {
                let words = stage.split_whitespace().skip_while(|&word| word != "cenote");
                let words: Vec<_> = words.take_while(|&word| word != ">" && word != "<").collect();
                if let (false, Err(error)) = (words.is_empty(), Cli::try_parse_from(&words)) {
                    panic!("{stage}\n{error}");
                }
            }
        });
    }

    #[test]
    fn every_example_belongs_to_a_command() {
        let shown = std::cell::RefCell::new(String::new());
        visit(&definition(), "cenote", &|command, _| {
            shown.borrow_mut().extend(command.get_after_help().map(|text| text.to_string()));
        });
        EXAMPLES.lines().for_each(|line| assert!(shown.borrow().contains(line), "{line}"));
    }

    #[test]
    fn the_reference_lists_every_command() {
        let page = include_str!("../../docs/commands.md");
        visit(&definition(), "", &|command, path| {
            let name = path.trim_start().trim_start_matches("dataset ");
            let is_listed = [' ', '`'].iter().any(|end| page.contains(&format!("`{name}{end}")));
            assert!(command.has_subcommands() || is_listed, "docs/commands.md lacks '{name}'");
        });
    }
}
