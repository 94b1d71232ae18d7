//! How OpenZFS answers a command line that it cannot parse, and why cenote lacks what was asked for.

use clap::error::{ContextKind, Error, ErrorKind};

use super::Program;
use crate::text::escape;

/// What a program of OpenZFS has, and cenote has no idea of.
pub struct Lacking {
    /// The names of commands, and the reason.
    pub commands: &'static [(&'static str, &'static str)],
    /// The names of commands, the letters of their options, and the reason.
    pub options: &'static [(&'static str, &'static str, &'static str)],
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|it| it == name)
}

fn missing_operand(program: Program, verb: &str, operand: &str) -> Option<&'static str> {
    Some(match (program, verb) {
        (Program::Zpool, _) if operand.starts_with("<NAME>") => "missing pool name argument",
        (Program::Zpool, _) if operand.starts_with("<[LAYOUT]") => "missing vdev specification",
        (Program::Zfs, _) if !operand.starts_with('<') => return None,
        (Program::Zfs, "create") => "missing filesystem argument",
        (Program::Zfs, "snapshot" | "snap" | "send" | "receive" | "recv") => "missing snapshot argument",
        (Program::Zfs, "get" | "inherit") if operand.contains("PROPERTY") => "missing property argument",
        (Program::Zfs, _) => "missing dataset argument",
        _ => return None,
    })
}

/// The whole answer, where OpenZFS's first line is known.
pub fn reword(program: Program, lacking: &Lacking, error: &Error) -> Option<String> {
    let context = |kind| error.get(kind).map(|value| escape(&value.to_string()).into_owned());
    let verb = std::env::args_os().nth(1).unwrap_or_default().to_string_lossy().into_owned();
    let (line, reason) = match error.kind() {
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => ("missing command".into(), None),
        ErrorKind::InvalidSubcommand => {
            let word = context(ContextKind::InvalidSubcommand)?;
            let reason = lacking.commands.iter().find(|(names, _)| is_among(names, &word));
            (format!("unrecognized command '{word}'"), reason.map(|(_, reason)| *reason))
        }
        ErrorKind::UnknownArgument => {
            let word = context(ContextKind::InvalidArg)?;
            let Some(option) = word.strip_prefix('-') else {
                return Some(format!("too many arguments\n{error}"));
            };
            let is_meant = |(verbs, letters, _): &&(&str, &str, &str)| {
                option.len() == 1 && letters.contains(option) && is_among(verbs, &verb)
            };
            let reason = lacking.options.iter().find(is_meant).map(|(.., reason)| *reason);
            (format!("invalid option '{}'", if option.len() == 1 { option } else { &word }), reason)
        }
        ErrorKind::InvalidValue | ErrorKind::ValueValidation => {
            let what = match context(ContextKind::InvalidArg)? {
                option if option.contains("PROPERTY,") => "bad property list: invalid property",
                option if option.contains("PROPERTY>") => "invalid property",
                option if option.contains("ACTIVITY") => "invalid activity",
                option if option.contains("TYPE") => "invalid type",
                option if option.contains("SOURCE") => "invalid source",
                option if option.contains("FIELD") => "invalid column name",
                _ => return None,
            };
            (format!("{what} '{}'", context(ContextKind::InvalidValue)?), None)
        }
        ErrorKind::MissingRequiredArgument => {
            (missing_operand(program, &verb, &context(ContextKind::InvalidArg)?)?.into(), None)
        }
        _ => return None,
    };
    Some(match reason {
        Some(reason) => format!("{line}\ncenote does not have it: {reason}\n"),
        None => format!("{line}\n{error}"),
    })
}
