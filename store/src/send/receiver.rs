//! Taking streams apart: what becomes of each snapshot, and going on past a dataset that fails.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::destination::Destination;
use super::follow::{Follower, Manifest};
use super::input::{Event, Input};
use super::options::{Naming, ReceiveEvent, ReceiveOptions};
use super::rehearsal::Rehearsal;
use super::target::{Incoming, make_parents};
use super::writer::PoolWriter;
use super::{invalid, is_of_one_dataset, out_of_order};
use crate::format::Malformed;
use crate::format::ids::ObjectId;
use crate::format::stream::{Begin, Message};
use crate::space::Priority;
use crate::{DatasetName, Error, Name, Result, SnapshotName};

/// How far a receive has come. A server that starts in the middle of one goes on from this.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Handover {
    step: Step,
    stream: Stream,
    failures: u64,
}

#[derive(Default, Serialize, Deserialize)]
enum Step {
    /// A manifest, a `Begin` or the end of the input comes next.
    #[default]
    Between,
    Receiving {
        begin: Box<Begin>,
        saved: Option<ObjectId>,
    },
    Passing {
        begin: Box<Begin>,
    },
    /// The stream's last `End` has been read.
    Closing,
}

/// What is known of one stream of the input.
#[derive(Default, Serialize, Deserialize)]
struct Stream {
    /// The manifest, while it is being read.
    manifest: Option<Manifest>,
    follower: Option<Follower>,
    /// The name here of the dataset that was named to `send`. It is known from the first snapshot on.
    top: Option<DatasetName>,
    /// The paths of the datasets whose remaining snapshots are passed over.
    failed: BTreeSet<String>,
}

/// Receives streams into one dataset and those below it.
pub(crate) struct Receiver<'a> {
    target: &'a Name,
    options: &'a ReceiveOptions,
    destination: &'a dyn Destination,
    pub state: Handover,
    /// What would have ended the receive, if this were not a dry run that verifies the rest.
    refusal: Option<Error>,
}

type Report<'a> = &'a mut dyn FnMut(ReceiveEvent);

impl<'a> Receiver<'a> {
    pub(crate) fn new(
        target: &'a Name,
        options: &'a ReceiveOptions,
        writer: &'a PoolWriter<'_>,
        state: Handover,
    ) -> Self {
        Self { target, options, destination: writer, state, refusal: None }
    }

    pub(crate) fn dry(target: &'a Name, options: &'a ReceiveOptions, rehearsal: &'a Rehearsal) -> Self {
        Self { target, options, destination: rehearsal, state: Handover::default(), refusal: None }
    }

    /// If this fails with [`Error::Served`], `input` and `state` are what a server must go on with.
    pub(crate) fn run(&mut self, input: &Input<'_>, report: Report<'_>) -> Result<()> {
        let outcome = self.steps(input, report);
        if !matches!(outcome, Err(Error::Served { .. })) {
            self.destination.end_stream();
        }
        outcome?;
        let reason = match self.state.failures {
            0 => return self.refusal.take().map_or(Ok(()), Err),
            1 => "1 dataset is not up to date".into(),
            count => format!("{count} datasets are not up to date"),
        };
        Err(Error::refused(self.target, reason))
    }

    fn steps(&mut self, input: &Input<'_>, report: Report<'_>) -> Result<()> {
        loop {
            let after = |is_last| if is_last { Step::Closing } else { Step::Between };
            self.state.step = match &self.state.step {
                Step::Between => match input.next()? {
                    Event::Stalled => continue,
                    Event::Finished => return Ok(()),
                    Event::Message(message) => self.read(*message)?,
                    Event::Records(_) => return Err(out_of_order()),
                },
                Step::Receiving { begin, saved } => {
                    let (begin, mut saved) = (begin.clone(), *saved);
                    match self.receive(&begin, input, &mut saved, report) {
                        Ok(Some(is_last)) => after(is_last),
                        Ok(None) => Step::Passing { begin },
                        Err(error @ Error::Served { .. }) => {
                            self.state.step = Step::Receiving { begin, saved };
                            return Err(error);
                        }
                        Err(error) => {
                            self.fail(&begin, error, report)?;
                            Step::Passing { begin }
                        }
                    }
                }
                Step::Passing { begin } => after(self.destination.pass_over(begin, input)?.is_last),
                Step::Closing => self.close(report).map(|()| Step::Between)?,
            };
        }
    }

    /// Takes in a message that stands between snapshots.
    fn read(&mut self, message: Message) -> Result<Step> {
        let stream = &mut self.state.stream;
        match (message, &mut stream.manifest) {
            (Message::Manifest { scope }, None) if stream.top.is_none() => {
                stream.manifest = Some(Manifest::new(scope))
            }
            (Message::Dataset { dataset }, Some(manifest)) => manifest.add_dataset(dataset)?,
            (Message::Snapshot { snapshot }, Some(manifest)) => manifest.add_snapshot(snapshot)?,
            (Message::Begin { begin }, _) => {
                if stream.top.is_none() {
                    let manifest = stream.manifest.take();
                    let top = name_of_top(self.target, self.options.naming, manifest.as_ref(), &begin)?;
                    stream.follower = manifest.map(|manifest| Follower::new(manifest, top.clone()));
                    stream.top = Some(top);
                }
                return Ok(Step::Receiving { begin: begin.into(), saved: None });
            }
            _ => return Err(out_of_order()),
        }
        Ok(Step::Between)
    }

    /// Receives a snapshot, and says whether it was the stream's last. `None` if it is to be passed over.
    fn receive(
        &mut self,
        begin: &Begin,
        input: &Input<'_>,
        saved: &mut Option<ObjectId>,
        report: Report<'_>,
    ) -> Result<Option<bool>> {
        let (Stream { follower, top: Some(top), failed, .. }, destination) =
            (&mut self.state.stream, self.destination)
        else {
            return Err(out_of_order());
        };
        if failed.contains(&begin.path) || self.refusal.is_some() {
            return Ok(None);
        }
        let mut incoming = Incoming::new(self.target, top, begin.clone(), self.options)?;
        incoming.is_under_way = saved.is_some();
        let mut is_present = false;
        match follower.as_mut().filter(|follower| follower.is_recursive()) {
            Some(follower) => is_present = !follower.admit(destination, &mut incoming, report)?,
            None if begin.is_package || self.options.naming == Naming::WithoutPool => {
                destination.edit(Priority::Grow, &incoming.command(), &mut |stage, _| {
                    // Snapshots that have already arrived are skipped, so a stream of several can
                    // be run again after a cut.
                    is_present = begin.is_package && incoming.is_present(stage.catalog())?;
                    if !is_present && make_parents(stage, &incoming)? {
                        incoming.target(stage.catalog())?;
                    }
                    Ok(())
                })?;
            }
            None => {}
        }
        if is_present {
            return Ok(None);
        }
        let taken = destination.take(&incoming, input, saved)?;
        follower.iter_mut().for_each(|follower| follower.note_arrival(begin, &taken));
        taken.events.into_iter().for_each(&mut *report);
        let is_incremental = begin.position.base.is_some();
        report(ReceiveEvent::Received { source: incoming.source, name: incoming.name, is_incremental });
        Ok(Some(taken.end.is_last))
    }

    /// Gives up on a snapshot's dataset, or else on the whole receive.
    fn fail(&mut self, begin: &Begin, error: Error, report: Report<'_>) -> Result<()> {
        let Stream { follower, top, failed, .. } = &mut self.state.stream;
        let has_others = match follower {
            Some(follower) => follower.can_do_without(&begin.path),
            // If the first snapshot is refused, the target is something else, and nothing belongs beneath it.
            None => begin.is_package && !(begin.path.is_empty() && begin.position.base.is_none()),
        };
        let Some(top) = top.as_ref().filter(|_| is_of_one_dataset(&error)) else { return Err(error) };
        if has_others {
            failed.insert(begin.path.clone());
            follower.iter_mut().for_each(|follower| follower.note_failure(&begin.path, &error));
            self.state.failures += 1;
            report(ReceiveEvent::Failed { name: format!("{top}{}", begin.path), error });
        } else if self.options.dry_run {
            self.refusal = Some(error);
        } else {
            return Err(error);
        }
        Ok(())
    }

    fn close(&mut self, report: Report<'_>) -> Result<()> {
        self.destination.end_stream();
        if let Some(follower) = self.state.stream.follower.as_mut().filter(|_| self.refusal.is_none()) {
            follower.close(self.destination, self.options, report)?;
            self.state.failures += follower.complaints();
        }
        let Stream { follower, top, .. } = std::mem::take(&mut self.state.stream);
        if let Some(name) =
            top.filter(|_| self.options.prune && !follower.is_some_and(|it| it.is_recursive()))
        {
            report(ReceiveEvent::Unprunable { name });
        }
        Ok(())
    }
}

/// The name here of the dataset that was named to `send`. `begin` is the stream's first.
fn name_of_top(
    target: &Name,
    naming: Naming,
    manifest: Option<&Manifest>,
    begin: &Begin,
) -> Result<DatasetName> {
    let Name::Dataset(parent) = target else {
        let reason = "the sender's name can only be added to a dataset's; leave out the snapshot's name";
        return if naming == Naming::Exact {
            Ok(target.dataset().clone())
        } else {
            Err(Error::refused(target, reason))
        };
    };
    let source: Option<DatasetName> = match manifest {
        Some(manifest) => manifest.scope.source.parse().ok(),
        None => begin.position.source.parse::<SnapshotName>().ok().map(|name| name.dataset().clone()),
    };
    let source = source.ok_or_else(|| invalid(Malformed("snapshot name")))?;
    match naming {
        Naming::Exact => Ok(parent.clone()),
        Naming::WithoutPool => format!("{parent}{}", &source.as_str()[source.pool().len()..]).parse(),
        Naming::LastComponent => parent.child(source.last()),
    }
}
