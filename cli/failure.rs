//! What a command fails with, how that reads, and the exit status that it earns.

use std::fmt::{self, Display};
use std::io;
use std::process::ExitCode;

use cenote_store::{Condition, Error, Severity};

use crate::advice;
use crate::text::escape;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// How a run ends. Of several outcomes the greatest is the one reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    Usage = 2,
    Key = 3,
    Damage = 4,
    Interrupted = 130,
    ClosedPipe = 141,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// An error as the user meets it: `cannot <verb> '<name>': <cause>`.
#[derive(Debug)]
pub struct Failure {
    /// The verb and the name.
    action: Option<(Box<str>, Box<str>)>,
    /// The dataset, snapshot or bucket that the cause is true of, unless the action names it.
    culprit: Option<String>,
    cause: String,
    condition: Option<Condition>,
    hint: Option<String>,
    exit: Exit,
}

impl Failure {
    pub fn new(exit: Exit, cause: impl Display) -> Self {
        Self { action: None, culprit: None, cause: cause.to_string(), condition: None, hint: None, exit }
    }

    /// An ordinary failure.
    pub fn other(cause: impl Display) -> Self {
        Self::new(Exit::Failure, cause)
    }

    /// Says what was being done, unless something nearer to the cause already has.
    pub fn about(mut self, verb: &str, name: impl Display) -> Self {
        if self.action.is_none() {
            let name = name.to_string();
            self.culprit.take_if(|culprit| *culprit == name);
            self.action = Some((verb.into(), name.into()));
        }
        self
    }

    /// Adds advice. It gets a line of its own, because scripts match the first.
    pub fn with_hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    pub fn with_condition(self, condition: Condition) -> Self {
        Self { condition: Some(condition), ..self }
    }

    pub fn exit(&self) -> Exit {
        self.exit
    }

    /// Its text without the advice.
    pub fn first_line(self) -> String {
        Self { hint: None, ..self }.to_string()
    }

    pub fn condition(&self) -> Option<Condition> {
        self.condition
    }

    pub fn advice(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    pub fn parts(&self) -> Parts<'_> {
        let (verb, name) = self.action.as_ref().map_or(("", ""), |(verb, name)| (verb, name));
        Parts { verb, name, culprit: self.culprit.as_deref().unwrap_or(name), cause: &self.cause }
    }
}

/// What a [`Failure`]'s first line is made of, for wording it in another way.
#[derive(Clone, Copy)]
pub struct Parts<'a> {
    pub verb: &'a str,
    pub name: &'a str,
    /// What the cause is true of.
    pub culprit: &'a str,
    pub cause: &'a str,
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.action {
            Some((verb, name)) => write!(f, "cannot {} '{}': ", escape(verb), escape(name)),
            None => f.write_str("error: "),
        }?;
        self.culprit.iter().try_for_each(|culprit| write!(f, "'{}': ", escape(culprit)))?;
        f.write_str(&escape(&self.cause))?;
        self.hint.iter().try_for_each(|hint| write!(f, "\n{}", escape(hint)))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let exit = match (&error, error.severity()) {
            (Error::Interrupted, _) => Exit::Interrupted,
            (Error::Host { source }, _) if source.kind() == io::ErrorKind::BrokenPipe => Exit::ClosedPipe,
            (_, Severity::Key) => Exit::Key,
            (_, Severity::Damage) => Exit::Damage,
            _ => Exit::Failure,
        };
        let failure = Self { condition: error.condition(), ..Self::new(exit, advice::cause(&error)) };
        match &error {
            Error::NoSuchDataset { name } => failure.about("open", name),
            // A recursive command can be stopped by something other than its operand.
            Error::Refused { name, .. } | Error::DatasetExists { name } => {
                let is_named = failure.cause.contains(&format!("'{name}'"));
                Self { culprit: (!is_named).then(|| name.clone()), ..failure }
            }
            Error::Bucket { url, reason } => {
                Self { culprit: Some(url.clone()), cause: advice::advised(reason), ..failure }
            }
            _ => failure,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(source: io::Error) -> Self {
        host(source).into()
    }
}

/// An I/O error as the store's, for a callback that the store runs.
pub fn host(source: io::Error) -> Error {
    Error::Host { source }
}

/// [`Failure::about`] for results.
pub trait About<T> {
    fn about(self, verb: &str, name: impl Display) -> Result<T>;
}

impl<T, E: Into<Failure>> About<T> for Result<T, E> {
    fn about(self, verb: &str, name: impl Display) -> Result<T> {
        self.map_err(|error| error.into().about(verb, name))
    }
}
