//! Ending tidily on Ctrl-C.
//!
//! Until something here is called the signals keep their default action, which
//! is safe: a pool survives its writer's death at any moment.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, process, thread};

use cenote_store::Progress;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::failure::Exit;

struct State {
    is_listening: bool,
    /// Set once [`on_termination`] has taken over.
    is_delegated: bool,
    cleanup: Option<Box<dyn FnOnce() + Send>>,
    /// The running job, and how long it gets to stop by itself.
    job: Option<(Arc<Progress>, Duration)>,
}

static STATE: Mutex<State> =
    Mutex::new(State { is_listening: false, is_delegated: false, cleanup: None, job: None });
static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn quit() -> ! {
    drop(Finally);
    process::exit(Exit::Interrupted as i32)
}

/// The first signal cancels the job, if there is one. A second does not wait for it.
fn respond(mut signals: Signals) {
    let mut arrivals = signals.forever();
    arrivals.next();
    if state().is_delegated {
        return;
    }
    let job = state().job.clone();
    if let Some((progress, grace)) = job {
        progress.cancel();
        thread::spawn(move || {
            thread::sleep(grace);
            quit()
        });
        arrivals.next();
    }
    quit()
}

fn listening() -> io::Result<MutexGuard<'static, State>> {
    let mut state = state();
    if !state.is_listening {
        let signals = Signals::new([SIGINT, SIGTERM])?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, INTERRUPTED.clone())?;
        }
        thread::Builder::new().name("signals".into()).spawn(|| respond(signals))?;
        state.is_listening = true;
    }
    Ok(state)
}

/// Whether a signal has arrived. The handler itself sets this, so it is already true when
/// the same Ctrl-C has killed the writer of a pipe and made its data look complete.
pub fn is_interrupted() -> bool {
    INTERRUPTED.load(SeqCst)
}

/// Has a signal cancel a job, and end the process if the job has not after `grace`.
pub fn cancel_on_interrupt(progress: Arc<Progress>, grace: Duration) -> io::Result<()> {
    listening()?.job = Some((progress, grace));
    Ok(())
}

/// Runs the cleanup given to [`finally`] when it is dropped.
#[must_use]
pub struct Finally;

/// Runs `cleanup` when the guard is dropped or a signal ends the process. Guards do not nest.
pub fn finally(cleanup: impl FnOnce() + Send + 'static) -> io::Result<Finally> {
    listening()?.cleanup = Some(Box::new(cleanup));
    Ok(Finally)
}

impl Drop for Finally {
    fn drop(&mut self) {
        // The lock is held throughout, so the process cannot end halfway through the cleanup.
        let mut state = state();
        if let Some(cleanup) = state.cleanup.take() {
            cleanup();
        }
    }
}

/// Has each request to end, by Ctrl-C, `kill` or a hang-up, call `act` and no more.
pub fn on_termination(act: impl Fn() + Send + 'static) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    state().is_delegated = true;
    thread::Builder::new().spawn(move || signals.forever().for_each(|_| act())).map(drop)
}

/// Turns a write past `ulimit -f` from a fatal signal into an error that can be reported.
pub fn survive_file_size_limit() {
    let _ = signal_hook::flag::register(SIGXFSZ, Arc::default());
}
