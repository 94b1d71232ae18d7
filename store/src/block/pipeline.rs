//! Runs jobs on worker threads, and hands their results back in order.
//!
//! A job carries one batch through every stage on one core, while it is in that
//! core's cache. Stages overlap because the workers are at different ones.

use std::collections::VecDeque;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Pipeline<T> {
    threads: usize,
    workers: Vec<JoinHandle<()>>,
    jobs: Option<Sender<Job>>,
    queue: Receiver<Job>,
    results: VecDeque<Receiver<T>>,
}

impl<T: Send + 'static> Pipeline<T> {
    /// With one thread, jobs run on the caller's. Workers start as jobs arrive.
    pub(crate) fn new(threads: usize) -> Self {
        let (jobs, queue) = unbounded();
        Self { threads, workers: Vec::new(), jobs: Some(jobs), queue, results: VecDeque::new() }
    }

    /// For jobs that begin with a read from the disk. One more worker keeps the cores busy meanwhile.
    pub(crate) fn for_reading(threads: usize) -> Self {
        Self::new(threads + usize::from(threads > 1))
    }

    /// Whether the caller should take a result before it submits more. This is
    /// what bounds the queue: each worker has one job in hand and one waiting.
    pub(crate) fn is_full(&self) -> bool {
        self.results.len() >= if self.threads > 1 { 2 * self.threads } else { 1 }
    }

    pub(crate) fn submit(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        if self.threads > 1 && self.workers.len() < self.threads.min(self.results.len() + 1) {
            let queue = self.queue.clone();
            let worker = thread::Builder::new().spawn(move || queue.iter().for_each(|job| job()));
            self.workers.extend(worker);
        }
        let Some(jobs) = self.jobs.as_ref().filter(|_| !self.workers.is_empty()) else {
            return self.run_here(job);
        };
        let (done, result) = bounded(1);
        self.results.push_back(result);
        jobs.send(Box::new(move || drop(done.send(job())))).expect("the pipeline holds the queue open");
    }

    /// Runs a job on the caller's thread, for one that is not worth a hand-over.
    pub(crate) fn run_here(&mut self, job: impl FnOnce() -> T) {
        let (done, result) = bounded(1);
        self.results.push_back(result);
        drop(done.send(job()));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    /// Waits for the oldest job.
    pub(crate) fn next(&mut self) -> Option<T> {
        Some(self.results.pop_front()?.recv().expect("a worker panicked"))
    }
}

/// No job may outlive the pipeline: it could write to space that is free again.
impl<T> Drop for Pipeline<T> {
    fn drop(&mut self) {
        self.jobs = None;
        self.queue.try_iter().for_each(drop);
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}
