//! The systemd units in `systemd/`, as they are to be installed.

use std::env;
use std::path::Path;

use crate::failure::{Failure, Result};

/// The first line of every unit that cenote has written, and may therefore replace or remove.
pub const MARK: &str =
    "# Written by 'cenote install', which may replace it. Make changes with 'systemctl edit'.\n";

/// What stands for the program, and for the file of variables, in the files.
const PROGRAM: &str = "/usr/bin/cenote";
const VARIABLES: &str = "EnvironmentFile=-/etc/default/cenote\n";
const USER_VARIABLES: &str = "EnvironmentFile=-%E/cenote/environment\n";

/// The variables that say where the registry is.
const KEPT_VARIABLES: [&str; 2] = ["CENOTE_HOME", "XDG_CONFIG_HOME"];

macro_rules! unit {
    ($directory:literal, $name:literal) => {
        ($name, include_str!(concat!("../systemd/", $directory, $name)))
    };
}

const SYSTEM: &[(&str, &str)] =
    &[unit!("system/", "cenote.service"), unit!("system/", "cenote-network.service")];
const USER: &[(&str, &str)] = &[unit!("user/", "cenote.service")];
const BOTH: &[(&str, &str)] = &[
    unit!("", "cenote-resilver.service"),
    unit!("", "cenote-scrub.service"),
    unit!("", "cenote-scrub.timer"),
];

/// Text as one word of a unit file, in which nothing is a specifier.
fn quote(text: &str) -> String {
    let mut word = String::from('"');
    for character in text.chars() {
        match character {
            '%' => word.push_str("%%"),
            '"' | '\\' => word.extend(['\\', character]),
            _ if character.is_ascii_control() => word.push_str(&format!("\\x{:02x}", character as u32)),
            _ => word.push(character),
        }
    }
    word + "\""
}

/// A program's path as the first word of a command line. The colon keeps systemd from expanding variables.
fn command_word(program: &Path) -> Result<String> {
    let is_refused = |character: char| character.is_control() || "\"'\\".contains(character);
    match program.to_str().filter(|path| !path.contains(is_refused)) {
        Some(PROGRAM) => Ok(PROGRAM.into()),
        Some(path) => Ok(format!(":{}", quote(path))),
        None => Err(Failure::other(format_args!(
            "systemd cannot run '{}': the path must be text without quotes, backslashes or control characters",
            program.display()
        ))),
    }
}

/// Lines that give a unit the registry that this process uses.
fn kept_variables() -> Result<String> {
    let mut lines = String::new();
    for name in KEPT_VARIABLES {
        let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { continue };
        let path = std::path::absolute(value)?;
        let path = path.to_str().ok_or_else(|| Failure::other(format_args!("{name} is not text")))?;
        lines += &format!("Environment={}\n", quote(&format!("{name}={path}")));
    }
    Ok(lines)
}

/// The name and text of each unit of the system, or of a user.
pub fn all(is_for_user: bool, program: &Path) -> Result<Vec<(&'static str, String)>> {
    let (own, file) = if is_for_user { (USER, USER_VARIABLES) } else { (SYSTEM, VARIABLES) };
    let (program, variables) = (command_word(program)?, kept_variables()? + file);
    let fill =
        |line: &str| if line == VARIABLES { variables.clone() } else { line.replacen(PROGRAM, &program, 1) };
    let text = |text: &str| MARK.to_owned() + &text.split_inclusive('\n').map(fill).collect::<String>();
    Ok(own.iter().chain(BOTH).map(|&(name, template)| (name, text(template))).collect())
}
