//! Obtaining secrets: from `--key-file`, the kernel, a dataset's `keylocation`, or by asking.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cenote_store::{DatasetName, Error, KernelKeyring, KeyFormat, KeyLocation, KeyRequest, Pool, Secret};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

use crate::failure::{Exit, Failure, Result};
use crate::password_agent;
use crate::terminal::{Line, Terminal, read_line};
use crate::text::warn;

const TRIES: usize = 3;

pub struct Keys {
    file: Option<PathBuf>,
    /// Whether questions go to systemd's password agents, and standard input is left alone.
    asks_agents: bool,
    /// The file may be a pipe, which can be read only once.
    file_secret: OnceCell<Secret>,
    stdin_has_data: Cell<bool>,
    unlock_time: Cell<Duration>,
    tried: RefCell<BTreeSet<DatasetName>>,
    warned_of: RefCell<BTreeSet<PathBuf>>,
}

/// Where the answer to `keylocation=prompt` comes from.
enum Prompt {
    Person(Person),
    Pipe(File),
}

/// Someone who can be asked for a secret, and asked again.
enum Person {
    AtTerminal(Terminal),
    /// An agent shows nothing but the question, so what was wrong with the last answer goes in front of the next.
    ThroughAgents {
        complaint: Cell<String>,
    },
}

impl Person {
    fn ask(&self, question: &str) -> Result<Line> {
        match self {
            Self::AtTerminal(terminal) => terminal.ask(&format!("{question} ")),
            Self::ThroughAgents { complaint } => password_agent::ask(&(complaint.take() + question)),
        }
    }

    fn complain(&self, error: &Error) -> io::Result<()> {
        match self {
            Self::AtTerminal(terminal) => terminal.tell(&format!("{error}; try again\n"))?,
            Self::ThroughAgents { complaint } => complaint.set(format!("{error}; try again. ")),
        }
        Ok(())
    }
}

/// What a command wants a dataset's current secret for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// To get at the key. A location that is given overrides the dataset's `keylocation`.
    Unlock(Option<&'a KeyLocation>),
    /// To show that the user knows the secret, so that a loaded key will not do.
    Prove,
}

/// The ways round a `keylocation` file that cannot be read.
fn advise_on_key_file(request: &KeyRequest, purpose: Purpose<'_>) -> String {
    let root = &request.root;
    let location = if typed_format(request).is_some() { "prompt" } else { "FILE" };
    let load = match purpose {
        Purpose::Unlock(_) => format!(", or 'cenote load-key -L {location} {root}'"),
        Purpose::Prove => String::new(),
    };
    format!("use --key-file FILE{load}; if the file has moved, use 'cenote set keylocation=FILE {root}'")
}

fn missing(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Exit::Key, cause)
}

/// The keyring that `CENOTE_KEYRING` chooses for loaded keys.
pub fn keyring() -> Result<KernelKeyring> {
    match std::env::var_os("CENOTE_KEYRING").unwrap_or_default().to_str() {
        Some("" | "user") => Ok(KernelKeyring::User),
        Some("session") => Ok(KernelKeyring::Session),
        _ => Err(Failure::new(Exit::Usage, "CENOTE_KEYRING must be 'user' or 'session'")),
    }
}

/// A dump would hold cleartext, and keys that were passing through the stack. The limit
/// alone does not stop one that is piped to a handler.
pub fn forbid_core_dumps() {
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
}

/// Standard input without a buffer, which would keep a copy of a secret and swallow what follows it.
pub fn unbuffered_stdin() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

fn noun(format: KeyFormat) -> &'static str {
    match format {
        KeyFormat::Passphrase => "passphrase",
        KeyFormat::Hex => "hex key",
        KeyFormat::Recovery => "recovery key",
        _ => "raw key",
    }
}

/// The first of a request's formats that is a line of text.
fn typed_format(request: &KeyRequest) -> Option<KeyFormat> {
    request.accepted.iter().copied().find(|&format| format != KeyFormat::Raw)
}

/// Takes a line from a pipe, and all of the pipe only if a raw key would do and the line does not.
fn read_piped<T>(
    mut pipe: File,
    request: &KeyRequest,
    attempt: impl Fn(&Secret) -> Result<T, Error>,
) -> Result<T> {
    let Some(format) = typed_format(request) else { return Ok(attempt(&Secret::from_reader(pipe)?)?) };
    let absent =
        || missing(format_args!("no {} on standard input; pipe one in, or use --key-file", noun(format)));
    let line = read_line(&mut pipe)?.ok_or_else(absent)?;
    match attempt(&Secret::new(line.as_slice())) {
        Err(Error::WrongKey { .. } | Error::InvalidSecret { .. })
            if request.accepted.contains(&KeyFormat::Raw) =>
        {
            Ok(attempt(&Secret::from_reader(line.as_slice().chain(pipe))?)?)
        }
        outcome => Ok(outcome?),
    }
}

/// Repeats an exchange for as long as it may have been a slip of the fingers.
fn with_retries<T>(person: &Person, mut exchange: impl FnMut() -> Result<Result<T, Error>>) -> Result<T> {
    for _ in 1..TRIES {
        match exchange()? {
            Err(error @ (Error::WrongKey { .. } | Error::InvalidSecret { .. })) => person.complain(&error)?,
            outcome => return Ok(outcome?),
        }
    }
    Ok(exchange()??)
}

impl Keys {
    pub fn new(file: Option<PathBuf>, asks_agents: bool) -> Self {
        Self {
            file,
            asks_agents,
            file_secret: OnceCell::new(),
            stdin_has_data: Cell::new(false),
            unlock_time: Cell::default(),
            tried: RefCell::default(),
            warned_of: RefCell::default(),
        }
    }

    /// Keeps secrets from being read from standard input, because the command's data comes that way.
    pub fn reserve_stdin(&self) {
        self.stdin_has_data.set(true);
    }

    /// The time spent on deriving and checking keys. The user's typing is no part of it.
    pub fn unlock_time(&self) -> Duration {
        self.unlock_time.get()
    }

    fn warn_if_exposed(&self, path: &Path) {
        if path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o044 != 0)
            && self.warned_of.borrow_mut().insert(path.into())
        {
            warn(format_args!("key file '{}' can be read by other users; use chmod 600", path.display()));
        }
    }

    fn read_file(&self, path: &Path) -> Result<Secret> {
        if !["-", "/dev/stdin", "/dev/fd/0"].iter().any(|stdin| path == Path::new(stdin)) {
            let secret = Secret::from_file(path)?;
            self.warn_if_exposed(path);
            Ok(secret)
        } else if self.stdin_has_data.get() {
            Err(missing("standard input carries the data, so --key-file must name something else"))
        } else {
            Ok(Secret::from_reader(unbuffered_stdin()?)?)
        }
    }

    /// The secret in `--key-file`, if that was given.
    pub fn given(&self) -> Result<Option<&Secret>> {
        if let (Some(path), None) = (&self.file, self.file_secret.get()) {
            let _ = self.file_secret.set(self.read_file(path)?);
        }
        Ok(self.file_secret.get())
    }

    fn prompts_on_pipe(&self) -> bool {
        !self.asks_agents && !self.stdin_has_data.get() && !io::stdin().is_terminal()
    }

    fn prompt(&self, request: &KeyRequest) -> Result<Prompt> {
        if self.prompts_on_pipe() {
            return Ok(Prompt::Pipe(unbuffered_stdin()?));
        }
        if typed_format(request).is_none() {
            return Err(missing("a raw key cannot be typed; use --key-file or keylocation=file:///path"));
        }
        if self.asks_agents {
            return Ok(Prompt::Person(Person::ThroughAgents { complaint: Cell::default() }));
        }
        let none =
            || missing("standard input carries the data and there is no terminal to ask on; use --key-file");
        Terminal::open().map(Person::AtTerminal).map(Prompt::Person).ok_or_else(none)
    }

    /// Unlocks a dataset, if it is encrypted. It is an error to give a key for one that is not.
    pub fn unlock(&self, pool: &Pool, name: &DatasetName) -> Result {
        self.unlock_keeping_secret(pool, name).map(drop)
    }

    /// The same, and returns the secret if it took one.
    pub fn unlock_keeping_secret(&self, pool: &Pool, name: &DatasetName) -> Result<Option<Secret>> {
        let needs_no_secret =
            || Ok::<_, Error>(pool.encryption_root(name)?.is_none() || pool.unlock_with_loaded_key(name)?);
        if pool.is_unlocked(name)? || (self.file.is_none() && needs_no_secret()?) {
            return Ok(None);
        }
        self.obtain(pool, name, Purpose::Unlock(None), |secret| {
            pool.unlock(name, secret).map(|()| Some(secret.clone()))
        })
    }

    /// Unlocks a second dataset, whose secret need not be the one in `--key-file`.
    pub fn unlock_another(&self, pool: &Pool, name: &DatasetName) -> Result {
        match self.given()? {
            Some(secret) if pool.unlock(name, secret).is_ok() => Ok(()),
            _ => Self::new(None, self.asks_agents).unlock(pool, name),
        }
    }

    /// Gives `attempt` a dataset's current secret: from `--key-file`, else from the purpose's location or
    /// its own `keylocation`. A loaded key is no secret, and is not used.
    pub fn obtain<T>(
        &self,
        pool: &Pool,
        name: &DatasetName,
        purpose: Purpose<'_>,
        attempt: impl Fn(&Secret) -> Result<T, Error>,
    ) -> Result<T> {
        let attempt = |secret: &Secret| {
            let start = Instant::now();
            let outcome = attempt(secret);
            self.unlock_time.set(self.unlock_time.get() + start.elapsed());
            outcome
        };
        let obtained = || {
            if let Some(secret) = self.given()? {
                return Ok(attempt(secret)?);
            }
            let request = pool.key_request(name)?.ok_or_else(|| Failure::other("it is not encrypted"))?;
            match (purpose, &request.location) {
                (Purpose::Unlock(Some(KeyLocation::File(path))), _) => {
                    return Ok(attempt(&self.read_file(path)?)?);
                }
                (Purpose::Unlock(None) | Purpose::Prove, KeyLocation::File(path)) => {
                    let advise = |failure: Failure| failure.with_hint(advise_on_key_file(&request, purpose));
                    return Ok(attempt(&self.read_file(path).map_err(advise)?)?);
                }
                _ => {}
            }
            match self.prompt(&request)? {
                Prompt::Pipe(pipe) => read_piped(pipe, &request, attempt),
                Prompt::Person(person) => with_retries(&person, || {
                    let noun = noun(typed_format(&request).unwrap_or(request.format));
                    let typed = person.ask(&format!("Enter {noun} for '{}':", request.root))?;
                    Ok(attempt(&Secret::new(typed.as_slice())))
                }),
            }
        };
        obtained().map_err(|failure| match failure.exit() {
            Exit::Damage => {
                failure.with_hint("if its key slots are lost, restore-key brings them back from a backup")
            }
            _ => failure,
        })
    }

    /// Unlocks a dataset if a loaded key, `--key-file` or its `keylocation` file will, and never asks.
    /// Each encryption root is tried once. True if the dataset is then unlocked.
    pub fn unlock_unasked(&self, pool: &Pool, name: &DatasetName) -> bool {
        let is_unlocked = || pool.is_unlocked(name).unwrap_or(false);
        if !is_unlocked()
            && !pool.unlock_with_loaded_key(name).unwrap_or(false)
            && let Ok(Some(request)) = pool.key_request(name)
            && self.tried.borrow_mut().insert(request.root)
            && !matches!(self.given(), Ok(Some(secret)) if pool.unlock(name, secret).is_ok())
            // A pipe or a device could keep the command waiting.
            && let KeyLocation::File(path) = &request.location
            && path.is_file()
        {
            let _ = Secret::from_file(path).and_then(|secret| pool.unlock(name, &secret));
        }
        is_unlocked()
    }

    /// A new secret, from the `keylocation` that was chosen for it.
    pub fn choose(&self, request: &KeyRequest) -> Result<Secret> {
        let checked = |secret: Secret| request.check(&secret).map(|()| secret);
        if let KeyLocation::File(path) = &request.location {
            return Ok(checked(self.read_file(path)?)?);
        }
        match self.prompt(request)? {
            Prompt::Pipe(pipe) => read_piped(pipe, request, |secret| checked(secret.clone())),
            Prompt::Person(person) => with_retries(&person, || {
                let noun = noun(request.format);
                let typed = person.ask(&format!("Enter new {noun} for '{}':", request.root))?;
                let secret = checked(Secret::new(typed.as_slice()));
                if secret.is_ok() && person.ask(&format!("Re-enter new {noun}:"))? != typed {
                    return Ok(Err(Error::InvalidSecret { reason: format!("the {noun}s do not match") }));
                }
                Ok(secret)
            }),
        }
    }

    /// Whether a secret would be read from a pipe on standard input.
    pub fn is_piped(&self, request: &KeyRequest) -> bool {
        request.location == KeyLocation::Prompt && self.prompts_on_pipe()
    }

    /// As [`Self::choose`], but `current` stands in if it would come from a pipe that has no more.
    pub fn choose_or(&self, request: &KeyRequest, current: Option<Secret>) -> Result<Secret> {
        let can_be_typed = typed_format(request).is_some();
        match current {
            Some(current) if self.is_piped(request) => {
                let rest = read_line(&mut unbuffered_stdin()?)?;
                match rest.as_ref() {
                    None => Ok(current),
                    Some(line) if can_be_typed => Ok(Secret::new(line.as_slice())),
                    Some(start) => Ok(Secret::from_reader(start.as_slice().chain(unbuffered_stdin()?))?),
                }
            }
            Some(current) if request.location == KeyLocation::Prompt && !can_be_typed => Ok(current),
            _ => self.choose(request),
        }
    }

    /// The secret, if any, for a dataset whose creation needs no current one. `--key-file` then
    /// answers the prompt; with nothing to encrypt it is refused, as its user expects encryption.
    pub fn choose_first(&self, name: &DatasetName, request: Option<&KeyRequest>) -> Result<Option<Secret>> {
        match (request, &self.file) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(missing(format_args!(
                "a key was supplied, but '{name}' would not be encrypted; add encryption=on"
            ))),
            (Some(request), Some(_)) if request.location == KeyLocation::Prompt => Ok(self.given()?.cloned()),
            (Some(request), _) => self.choose(request).map(Some),
        }
    }
}
