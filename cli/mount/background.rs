//! Starting a pool's server in the background, for a command that mounts or shares.
//!
//! The command runs this program again as `serve --background`, and then is that server's client like any other. So
//! the server never sees a secret or the terminal. The two talk over the server's standard streams:
//!
//! 1. The server says whether it has started.
//! 2. The command connects, and says whether the server is [`ATTACHED`] to it.
//! 3. The server closes its output. From then on only its clients, mounts and shares keep it alive.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use cenote_store::{Error, Pool, ServerGuard};
use rustix::process::{Signal, getpid, kill_process};

use super::{logging, own_scope, serving};
use crate::context::Context;
use crate::failure::{About, Failure, Result};
use crate::signals;

const STARTED: u8 = b's';
/// Another server was quicker.
const OUTRUN: u8 = b'o';
/// The cause follows this.
const FAILED: u8 = b'f';
/// The server is to die with the command, until that sends [`DETACHED`].
const ATTACHED: u8 = b'a';
const DETACHED: u8 = b'd';

fn read_byte(mut input: impl Read) -> Option<u8> {
    let mut byte = [0];
    input.read_exact(&mut byte).ok().map(|()| byte[0])
}

fn this_program() -> Command {
    let mut program = Command::new("/proc/self/exe");
    program.arg0("cenote");
    program
}

/// A pool's server, as a command that needs one sees it.
pub struct Server {
    guard: Option<ServerGuard>,
    /// Set if this command has started it.
    child: Option<Child>,
}

impl Server {
    /// Keeps the pool's server from ending, and starts one if there is none. That dies with this process if it `is_attached`.
    pub fn hold(context: &Context, pool: &Pool, is_attached: bool) -> Result<Self> {
        let mut needs_scope = own_scope::is_needed();
        loop {
            if let Some(guard) = pool.hold_server()? {
                return Ok(Self { guard: Some(guard), child: None });
            }
            let mut program =
                if needs_scope { own_scope::command(pool.name().as_str())? } else { this_program() };
            let mut child = program
                .args(context.arguments_for_pools())
                .args(["serve", "--background", "--", pool.name().as_str()])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .about("start the server of", pool.name())?;
            let mut output = child.stdout.take().expect("it is piped");
            let word = read_byte(&mut output);
            if word == Some(STARTED) {
                let mut server = Self { guard: pool.hold_server()?, child: Some(child) };
                server.tell(if is_attached { ATTACHED } else { DETACHED });
                read_byte(output);
                return Ok(server);
            }
            let (cause, status) = (io::read_to_string(output)?, child.wait()?);
            match word {
                Some(OUTRUN) => {}
                Some(_) => return Err(Failure::other(cause)),
                // systemd-run has said why it failed. A server in the mount's unit is better than none.
                None if needs_scope => needs_scope = false,
                None => {
                    return Err(Failure::other(format_args!("the pool's server did not start: {status}")));
                }
            }
        }
    }

    /// A server that does not hear this has ended.
    fn tell(&mut self, word: u8) {
        let input = self.child.as_mut().and_then(|child| child.stdin.as_mut());
        let _ = input.map(|input| input.write_all(&[word]));
    }

    /// Lets the server end once it has nothing to serve.
    pub fn let_go(&mut self) {
        self.guard = None;
    }

    /// Leaves it running if it has other work, and otherwise waits for its end.
    pub fn leave(mut self, pool: Option<&Pool>) {
        self.let_go();
        self.tell(DETACHED);
        if let Some((mut child, pool)) = self.child.zip(pool)
            && pool.server_process().is_ok_and(|process| process != Some(child.id()))
        {
            let _ = child.wait();
        }
    }
}

/// Runs work that gives the pool's server something to serve.
pub fn with_server<T>(context: &Context, pool: &Pool, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let server = Server::hold(context, pool, false)?;
    work().inspect_err(|_| server.leave(Some(pool)))
}

/// Closes the descriptors that the command was given, since their other ends may be waited on.
#[expect(unsafe_code, reason = "closing a descriptor by its number has no safe wrapper")]
fn close_inherited() -> io::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    let numbers: Vec<RawFd> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|&number| number > 2) {
        // SAFETY: all that this program opens is closed on `exec`, so nothing here owns a descriptor without that flag.
        unsafe {
            if libc::fcntl(number, libc::F_GETFD) == 0 {
                libc::close(number);
            }
        }
    }
    Ok(())
}

/// The server's side.
pub fn serve(context: &Context, pool: &str) -> Result {
    rustix::thread::set_name(c"cenote").and_then(|()| rustix::process::setsid()).map_err(io::Error::from)?;
    close_inherited()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let say = |words: &[u8]| io::stdout().write_all(words).and_then(|()| io::stdout().flush());
    // The command has opened the pool too, and has said what there is to say of it.
    context.hide_pool_warnings();
    let started = serving::pool_to_serve(context, pool).and_then(|pool| {
        logging::to_file(pool.name().as_str());
        match pool.serve(None) {
            Err(Error::Refused { .. }) => Ok(None),
            serving => Ok(Some(serving?)),
        }
    });
    let mut serving = match started {
        Ok(Some(serving)) => serving,
        Ok(None) => return Ok(say(&[OUTRUN])?),
        Err(failure) => return Ok(say(&[&[FAILED], failure.parts().cause.as_bytes()].concat())?),
    };
    signals::on_termination(serving::stop_serving)?;
    std::env::set_current_dir("/")?;
    rustix::stdio::dup2_stderr(&null).map_err(io::Error::from)?;
    if say(&[STARTED]).is_ok() && read_byte(io::stdin()) == Some(ATTACHED) {
        std::thread::Builder::new().spawn(|| {
            if read_byte(io::stdin()).is_none() {
                let _ = kill_process(getpid(), Signal::KILL);
            }
        })?;
    }
    serving.let_go();
    rustix::stdio::dup2_stdout(&null).map_err(io::Error::from)?;
    serving.finish();
    Ok(())
}
