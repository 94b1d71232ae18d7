//! Asking for a secret through systemd's password agents, which reach the console or a splash screen while the machine boots.

use std::process::{Command, Stdio};

use crate::failure::{Exit, Failure, Result, host};
use crate::terminal::{Line, read_line};

const PROGRAM: &str = "systemd-ask-password";

/// Returns the answer. The program gives up after 90 seconds without one, so that an unattended machine goes on booting.
pub fn ask(question: &str) -> Result<Line> {
    let mut command = Command::new(PROGRAM);
    // It reads standard input only if that is a terminal, and then asks there.
    command.args(["--icon=drive-harddisk", "--", question]).stdout(Stdio::piped());
    let mut child = command
        .spawn()
        .map_err(|error| Failure::new(Exit::Key, format_args!("cannot run {PROGRAM}: {}", host(error))))?;
    let line = read_line(&mut child.stdout.take().expect("it was piped"));
    let has_answered = child.wait()?.success();
    line?
        .filter(|_| has_answered)
        .ok_or_else(|| Failure::new(Exit::Key, format_args!("no key was entered through {PROGRAM}")))
}
