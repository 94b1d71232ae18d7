//! What happens at a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, tcgetattr};

use crate::support::{Sandbox, wait_until};

/// Starts a command in a session of its own, with its stderr as the controlling terminal or with none.
#[expect(unsafe_code, reason = "a session can only be made between fork and exec")]
fn in_new_session(command: &mut Command, has_terminal: bool) -> &mut Command {
    // SAFETY: the closure makes system calls only, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            rustix::process::setsid()?;
            if has_terminal {
                rustix::process::ioctl_tiocsctty(std::os::fd::BorrowedFd::borrow_raw(2))?;
            }
            Ok(())
        })
    }
}

/// A script on a pseudo-terminal, and the user in front of that.
struct Session {
    child: Child,
    user_side: File,
    program_side: File,
    screen: String,
    answered: usize,
}

impl Session {
    fn start(sandbox: &Sandbox, script: &str) -> Self {
        let user_side = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::grantpt(&user_side).and_then(|()| pty::unlockpt(&user_side)).unwrap();
        rustix::fs::fcntl_setfl(&user_side, OFlags::NONBLOCK).unwrap();
        let name = pty::ptsname(&user_side, []).unwrap();
        let program_side = File::from(
            rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap(),
        );
        let stream = || program_side.try_clone().unwrap();
        let child =
            in_new_session(sandbox.shell(script).stdin(stream()).stdout(stream()).stderr(stream()), true)
                .spawn()
                .unwrap();
        Self { child, user_side: user_side.into(), program_side, screen: String::new(), answered: 0 }
    }

    fn look(&mut self) -> &str {
        let mut shown = Vec::new();
        // It ends in an error once it has all that has been printed.
        let _ = self.user_side.read_to_end(&mut shown);
        self.screen += &String::from_utf8_lossy(&shown).replace('\r', "");
        &self.screen[self.answered..]
    }

    /// Waits for the next question, and types.
    fn answer(&mut self, keys: &str) -> &mut Self {
        wait_until("it asks", || {
            self.look()
                .split('\n')
                .next_back()
                .is_some_and(|line| line.contains("nter ") && line.ends_with(": "))
        });
        self.answered = self.screen.len();
        self.user_side.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// The exit status, and all that the terminal showed.
    fn finish(&mut self) -> (i32, &str) {
        wait_until("it exits", || {
            self.look();
            self.child.try_wait().unwrap().is_some()
        });
        self.look();
        assert!(
            tcgetattr(&self.program_side).unwrap().local_modes.contains(LocalModes::ECHO),
            "echo is left off"
        );
        (self.child.wait().unwrap().code().unwrap(), &self.screen)
    }
}

fn with_passphrase() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run("cenote pool create t; echo 'open sesame' | cenote create $ENCRYPTED t/e");
    sandbox
}

#[test]
fn a_new_secret_is_typed_twice_and_never_shown() {
    let sandbox = with_passphrase();
    let mut session = Session::start(&sandbox, "exec cenote create $ENCRYPTED t/new > stdout");
    for keys in ["short\n", "first try\n", "first typo\n", "second try\n", "second try\r"] {
        session.answer(keys);
    }
    let screen = "Enter new passphrase for 't/new': \n\
        passphrase is too short: the minimum is 8 bytes; try again\n\
        Enter new passphrase for 't/new': \n\
        Re-enter new passphrase: \n\
        the passphrases do not match; try again\n\
        Enter new passphrase for 't/new': \n\
        Re-enter new passphrase: \n";
    assert_eq!(session.finish(), (0, screen));
    assert_eq!(sandbox.read("stdout"), b"");
    sandbox.run("printf 'second try' | cenote ls t/new");
}

#[test]
fn change_key_asks_for_the_old_secret_and_twice_for_the_new() {
    let sandbox = with_passphrase();
    let mut session = Session::start(&sandbox, "exec cenote change-key t/e");
    let screen =
        "Enter passphrase for 't/e': \nEnter new passphrase for 't/e': \nRe-enter new passphrase: \n";
    assert_eq!(
        session.answer("open sesame\n").answer("open barley\n").answer("open barley\n").finish(),
        (0, screen)
    );
    sandbox.run("printf 'open barley' | cenote ls t/e");
}

#[test]
fn a_mismatched_confirmation_or_ctrl_c_changes_no_key() {
    let sandbox = with_passphrase();
    let before = sandbox.read("t.pool");
    for command in ["exec cenote change-key t/e", "exec cenote add-key t/e"] {
        let mut session = Session::start(&sandbox, command);
        session.answer("open sesame\n");
        for _ in 0..3 {
            session.answer("open barley\n").answer("open barely\n");
        }
        let (status, screen) = session.finish();
        assert!(status == 3 && screen.ends_with("'t/e': the passphrases do not match\n"), "{screen}");
        let mut session = Session::start(&sandbox, command);
        assert_eq!(session.answer("open sesame\n").answer("open barley\n").answer("\x03").finish().0, 130);
    }
    assert!(sandbox.read("t.pool") == before);
}

#[test]
fn a_recovery_key_is_shown_once_and_can_be_typed_where_the_key_file_is_lost() {
    let sandbox = Sandbox::with_pool();
    let mut session = Session::start(&sandbox, "exec cenote add-key --recovery tank/vault");
    let (advice, key) = session.finish().1.split_once('\n').unwrap();
    assert!(advice.contains("Write it down"), "{advice}");
    let mut session = Session::start(&sandbox, "rm key; exec cenote load-key -n -L prompt tank/vault");
    assert_eq!(session.answer(key).finish(), (0, "Enter recovery key for 'tank/vault': \n"));
}

#[test]
fn there_are_three_tries() {
    let sandbox = with_passphrase();
    for (last, status) in [("open sesame\n", 0), ("open barley\n", 3)] {
        let mut session = Session::start(&sandbox, "exec cenote ls t/e");
        assert_eq!(session.answer("open wheat\n").answer("\n").answer(last).finish().0, status);
    }
}

#[test]
fn giving_up_at_a_prompt_restores_echo() {
    let sandbox = with_passphrase();
    for (keys, status) in [("\x03", 130), ("\x04", 3)] {
        assert_eq!(Session::start(&sandbox, "exec cenote ls t/e").answer(keys).finish().0, status);
    }
}

#[test]
fn both_ends_of_a_pipeline_ask_at_the_terminal_in_turn() {
    let sandbox = with_passphrase();
    sandbox.run("echo data | cenote --key-file <(echo 'open sesame') cp-in - t/e:/a");
    let mut session = Session::start(&sandbox, "cenote -q cp-out t/e:/a - | cenote -q cp-in - t/e:/b");
    let screen = "Enter passphrase for 't/e': \n".repeat(2);
    assert_eq!(session.answer("open sesame\n").answer("open sesame\n").finish(), (0, &*screen));
    assert_eq!(sandbox.run("echo 'open sesame' | cenote cp-out t/e:/b -"), "data\n");
}

#[test]
fn data_on_stdin_is_never_taken_for_the_secret() {
    let sandbox = with_passphrase();
    let output = in_new_session(&mut sandbox.shell("cenote cp-in - t/e:/f <<< 'open sesame'"), false)
        .output()
        .unwrap();
    let message = "cannot unlock 't/e': standard input carries the data and there is no terminal to ask on; use --key-file\n";
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(3), message));
}

#[test]
fn a_copy_shows_its_progress() {
    let sandbox = Sandbox::with_pool();
    let feed = "head -c 100M /dev/zero; until [ -e seen ]; do sleep 0.01; done";
    let mut session = Session::start(&sandbox, &format!("({feed}) | cenote cp-in - tank/plain:/f"));
    wait_until("the bar is drawn", || session.look().contains(" MiB"));
    sandbox.write("seen", "");
    assert_eq!(session.finish().0, 0);
}

#[test]
fn a_file_name_cannot_drive_the_terminal() {
    let sandbox = Sandbox::with_pool();
    sandbox.run(r"cenote mkdir tank/plain:/$'a\e[2J\n\xff'");
    assert_eq!(Session::start(&sandbox, "exec cenote ls tank/plain").finish(), (0, "a\\x1b[2J\\n\\xff\n"));
}

#[test]
fn a_stream_is_neither_written_to_a_terminal_nor_read_from_one() {
    let sandbox = Sandbox::with_pool();
    for script in ["cenote snapshot tank@s; cenote send tank@s", "cenote receive tank/new"] {
        let mut session = Session::start(&sandbox, script);
        let (status, screen) = session.finish();
        assert!(status == 1 && screen.contains("a terminal; redirect"), "{status}: {screen}");
    }
}
