//! A long job as the user sees it: a progress bar on the terminal, and a Ctrl-C that works.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cenote_store::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use crate::context::Context;
use crate::failure::Result;
use crate::signals;

/// Also the wait before the first drawing, so that a quick job shows nothing.
const REDRAW: Duration = Duration::from_millis(150);
const WITH_TOTAL: &str = "{prefix} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta} left{msg}";
const WITHOUT_TOTAL: &str = "{prefix} {bytes} {bytes_per_sec} {elapsed}{msg}";

/// The counters of a job that is under way. Its bar goes when it is dropped.
pub struct Job {
    progress: Arc<Progress>,
    bar: ProgressBar,
    painter: Option<(Sender<()>, JoinHandle<()>)>,
}

fn paint(bar: &ProgressBar, progress: &Progress) {
    let (bytes, total_bytes) = (progress.bytes(), progress.total_bytes());
    let template = if total_bytes == 0 { WITHOUT_TOTAL } else { WITH_TOTAL };
    bar.set_style(
        ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> "),
    );
    bar.update(|state| {
        state.set_len(total_bytes.max(bytes));
        state.set_pos(bytes);
    });
    if progress.files() > 1 {
        bar.set_message(format!(", {} files", progress.files()));
    }
}

impl Job {
    /// Starts a job that may be blocked on a pipe or a lock when Ctrl-C comes, and that
    /// leaves nothing behind if it is then cut short.
    pub fn start(context: &Context, label: &'static str) -> Result<Self> {
        Self::with_grace(context, label, Duration::from_secs(1))
    }

    /// Starts a job that gets `grace` to clean up after Ctrl-C.
    pub fn with_grace(context: &Context, label: &'static str, grace: Duration) -> Result<Self> {
        let progress = Arc::new(Progress::default());
        signals::cancel_on_interrupt(progress.clone(), grace)?;
        if context.quiet || !io::stderr().is_terminal() {
            return Ok(Self { progress, bar: ProgressBar::hidden(), painter: None });
        }
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("").expect("it is empty"))
            .with_prefix(label);
        let (running, stopped) = mpsc::channel();
        let painter = thread::spawn({
            let (bar, progress) = (bar.clone(), progress.clone());
            move || {
                while stopped.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                    // Until data flows, another command of the pipeline may be prompting on this line.
                    if progress.bytes() > 0 || progress.files() > 0 {
                        paint(&bar, &progress);
                    }
                }
            }
        });
        Ok(Self { progress, bar, painter: Some((running, painter)) })
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Takes the bar out of the way while `print` runs.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some((running, painter)) = self.painter.take() {
            drop(running);
            let _ = painter.join();
            self.bar.finish_and_clear();
        }
    }
}
