//! Everything that was made in a kept work folder, and from what.
//!
//! The build's own tools go first, and decide what to run as they would by hand. Then the history is reviewed:
//!
//! | a command that has not run again | the ruling |
//! |---|---|
//! | used nothing that has changed | it stands |
//! | used something that has changed, or wrote into `$out` | its outputs are removed, and there is another round |
//! | has lost its outputs that way before | the node runs from clean |
//! | was started by a make or ninja whose own inputs have changed | the node runs from clean |

use super::answers::{Answers, Files};
use super::past::{Doubt, Entry, Past, State, distinct};
use crate::disk;
use crate::exec::trace::{Command, Commands, Handling, Origin, Part, PathId, Query, Use};
use crate::model::{Bytes, Digest, Map, Set};
use crate::workspace::Stamp;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    answers: Answers,
    past: Past,
    /// Each output as it was left.
    stamps: Map<PathId, Stamp>,
    /// The folders that each step made.
    folders: Map<Digest, Vec<PathId>>,
    /// What was made by steps that every run repeats, or that failed. The next run starts without it.
    litter: Vec<PathId>,
    /// Paths that were written or removed, and whose answers are yet to be renewed.
    touched: Vec<PathId>,
    /// Every path that this round's Bazel has looked at.
    #[serde(skip)]
    known_to_bazel: Option<Set<PathId>>,
}

/// How a round's commands ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Succeeded,
    Failed,
    /// By Ctrl-C or a timeout.
    Stopped,
}

#[derive(Debug, PartialEq)]
pub enum Ruling {
    /// The outcome is what a clean run would give.
    Stands,
    /// The steps must run once more, for this reason.
    Again(String),
    Clean(String),
}

impl History {
    /// Takes in what has changed in the source, the dependencies and the project. Returns why the folder is of no use.
    pub fn notice(&mut self, files: &Files) -> Option<String> {
        let mut changed = self.answers.renew_inputs(files);
        changed.sort_unstable();
        self.past.outdate(&changed);
        self.void_because(files)
    }

    fn void_because(&self, files: &Files) -> Option<String> {
        self.past.states().into_iter().zip(self.past.entries()).find_map(|(state, entry)| match state {
            State::Void(cause) if !entry.command.outputs.is_empty() => Some(self.describe(cause, files)),
            _ => None,
        })
    }

    fn describe(&self, index: usize, files: &Files) -> String {
        let Entry { command: Command { name, .. }, outdated, doubt } = &self.past.entries()[index];
        match (outdated.first(), doubt) {
            (Some(&used), _) => format!("{}, which `{name}` had used", self.answers.describe(used, files)),
            (_, Some(Doubt::Mixed)) => format!("`{name}` left files of its earlier run in place"),
            (_, Some(Doubt::Discarded)) => format!("`{name}` lost its outputs"),
            (None, None) => format!("`{name}` had written into $out"),
        }
    }

    /// Readies the folder for a round. The source copy must be in place.
    pub fn begin(&mut self, files: &Files) -> Result<()> {
        self.past.prune();
        self.known_to_bazel = None;
        let litter = std::mem::take(&mut self.litter);
        self.remove(&litter, files)?;
        let outputs: Vec<(PathId, Stamp)> = self.stamps.iter().map(|(path, stamp)| (*path, *stamp)).collect();
        let lost: Vec<Option<PathId>> = crate::parallel::map(&outputs, 4 * crate::parallel::MANY, |(path, stamp)| {
            files.stat(self.answers.path(*path)).is_none_or(|now| !now.stamp.has_content_of(stamp)).then_some(*path)
        });
        let lost: Set<PathId> = lost.into_iter().flatten().collect();
        for index in 0..self.past.entries().len() {
            let entry = self.past.entry_mut(index);
            let has_lost = entry.command.outputs.iter().any(|path| lost.contains(path));
            match entry.command.part {
                Part::Step if has_lost => entry.doubt = Some(Doubt::Mixed),
                // Bazel runs a repository's rule again only without the marker that says that it has.
                Part::Bazel if !entry.outdated.is_empty() => {
                    (entry.outdated, entry.command.uses) = Default::default();
                    let markers = entry.command.outputs.iter().filter(|&&path| is_marker(self.answers.path(path)));
                    let markers: Vec<PathId> = markers.copied().collect();
                    self.remove(&markers, files)?;
                }
                Part::Job | Part::Script | Part::Informant if has_lost => self.discard(index, files)?,
                _ => {}
            }
        }
        self.touched.extend(lost);
        Ok(())
    }

    fn remove(&mut self, paths: &[PathId], files: &Files) -> Result<()> {
        for &id in paths {
            self.stamps.remove(&id);
            self.touched.push(id);
            files.removable(self.answers.path(id)).iter().try_for_each(|place| disk::remove(place))?;
        }
        Ok(())
    }

    /// Removes a command's outputs, so that it has to run again.
    fn discard(&mut self, index: usize, files: &Files) -> Result<()> {
        let entry = self.past.entry_mut(index);
        let outputs = entry.command.outputs.clone();
        match (entry.command.part, entry.doubt) {
            (_, Some(Doubt::Discarded)) => return Ok(()),
            (Part::Job, _) => entry.doubt = Some(Doubt::Discarded),
            // These run whenever the script that they belong to does.
            _ => (entry.command.outputs, entry.command.results, entry.doubt) = Default::default(),
        }
        self.remove(&outputs, files)
    }

    /// `None` if a step's outputs are still good. Otherwise it is why they are not, if it has ever run.
    pub fn objection_to_step(&self, identity: Digest, files: &Files) -> Option<Option<String>> {
        match self.past.step(identity).map(|index| &self.past.entries()[index]) {
            Some(Entry { outdated, doubt: None, .. }) if outdated.is_empty() => None,
            entry => Some(entry.and_then(|entry| Some(self.answers.describe(*entry.outdated.first()?, files)))),
        }
    }

    /// The files that a step made, and its folders with the innermost first.
    pub fn made_by_step(&self, identity: Digest, files: &Files) -> [Vec<PathBuf>; 2] {
        let outputs = self.past.step(identity).map_or(&[][..], |index| &self.past.entries()[index].command.outputs);
        [outputs, self.folders.get(&identity).map_or(&[], Vec::as_slice)].map(|ids| {
            let mut paths: Vec<PathBuf> = ids.iter().filter_map(|&id| files.removable(self.answers.path(id))).collect();
            paths.sort_unstable_by(|a, b| b.cmp(a));
            paths
        })
    }

    /// Removes what was made by steps that the node no longer has.
    pub fn keep_only_steps(&mut self, identities: &Set<Digest>, files: &Files) -> Result<()> {
        for index in 0..self.past.entries().len() {
            let Command { part, identity, outputs, .. } = &self.past.entries()[index].command;
            if *part == Part::Step && !identities.contains(identity) {
                self.remove(&outputs.clone(), files)?;
                self.past.remove_step(index);
            }
        }
        Ok(())
    }

    /// Has every step run again in the next round, because that puts back files of the source which they changed.
    pub fn distrust_steps(&mut self) {
        for index in 0..self.past.entries().len() {
            let entry = self.past.entry_mut(index);
            entry.doubt = entry.doubt.or((entry.command.part == Part::Step).then_some(Doubt::Mixed));
        }
    }

    /// Adds a step that succeeded, and that is skipped for as long as all that it used stays the same.
    pub fn add_step(&mut self, identity: Digest, name: &str, mut commands: Commands, files: &Files) {
        if let Some(index) = self.past.step(identity) {
            self.touched.extend(&self.past.entries()[index].command.outputs);
            self.past.entries()[index].command.outputs.iter().for_each(|path| _ = self.stamps.remove(path));
            self.past.remove_step(index);
        }
        for (command, _) in &mut commands.list {
            (command.identity, command.name) = (identity, name.to_owned());
        }
        let folders = commands.folders.iter().map(|&id| self.answers.id(commands.paths[id as usize].clone()));
        let folders: Vec<PathId> = folders.collect();
        let known = self.folders.entry(identity).or_default();
        known.extend(folders);
        distinct(known);
        self.add(commands, files);
        self.past.excuse_ninja(self.past.entries().len() - 1);
    }

    /// Adds what a step made that no later run may see. `except` is the step whose files were put back in its place.
    pub fn add_litter(&mut self, commands: Commands, except: Option<Digest>) {
        let Commands { paths, list, folders, .. } = commands;
        let spared = except.and_then(|identity| self.past.step(identity));
        let outputs = list.iter().flat_map(|(command, _)| &command.outputs);
        for &id in outputs.chain(folders.iter().filter(|_| spared.is_none())) {
            let id = self.answers.id(paths[id as usize].clone());
            if spared.is_none_or(|step| self.past.entries()[step].command.outputs.binary_search(&id).is_err()) {
                self.litter.push(id);
            }
        }
    }

    /// Adds the commands of a step that has ended, in whichever way.
    pub fn add(&mut self, Commands { paths, list, folders, removed }: Commands, files: &Files) {
        let is_source: Vec<bool> = paths.iter().map(|path| files.is_source(path)).collect();
        let mut is_written = vec![false; paths.len()];
        list.iter().flat_map(|(command, _)| &command.outputs).for_each(|&id| is_written[id as usize] = true);
        let mut ids = Renumbering { answers: &mut self.answers, ids: vec![None; paths.len()], paths: &paths };
        if list.iter().any(|(command, _)| command.part == Part::Bazel) {
            let outputs = (0..).zip(&paths).filter(|(_, path)| is_bazel_output(path));
            self.known_to_bazel.get_or_insert_default().extend(outputs.map(|(id, _)| ids.of(id)));
        }
        let removed: Set<PathId> = ids.of_all(removed).into_iter().collect();
        self.touched.extend(ids.of_all(folders).into_iter().chain(removed.iter().copied()));
        let mut new = Vec::with_capacity(list.len());
        for (mut command, handling) in list {
            let part = command.part;
            self.touched.extend(command.outputs.iter().map(|&id| ids.of(id)));
            command.outputs.retain(|&id| is_worth_keeping(part, &paths[id as usize]));
            let facts = |used: Use| (is_source[used.path() as usize], is_written[used.path() as usize]);
            let kept =
                command.uses.iter().filter_map(|&used| reduce(used, part, &paths[used.path() as usize], facts(used)));
            let kept = kept
                .filter(|used| used.origin() != Origin::Work || command.outputs.binary_search(&used.path()).is_err());
            command.uses = kept.map(|used| Use::new(ids.of(used.path()), used.origin(), used.query())).collect();
            distinct(&mut command.uses);
            (command.outputs, command.results) = (ids.of_all(command.outputs), ids.of_all(command.results));
            let [fresh, appended, read_early] = [handling.fresh, handling.appended, handling.read_early]
                .map(|list| ids.of_all(list.into_iter().filter(|&id| !is_source[id as usize])));
            new.push((Entry { command, outdated: Vec::new(), doubt: None }, Handling { fresh, appended, read_early }));
        }

        let changed = self.renew_work(files);
        for (entry, handling) in new.iter_mut().filter(|(entry, _)| entry.command.part == Part::Job) {
            // It ran before the command that makes one of its inputs, and so read what an earlier run had left.
            let others = handling.read_early.iter().filter(|path| entry.command.outputs.binary_search(path).is_err());
            for used in
                others.filter(|path| !removed.contains(path)).map(|&path| Use::new(path, Origin::Work, Query::Content))
            {
                entry
                    .outdated
                    .extend((changed.binary_search(&used).is_ok() || !self.answers.knows(used)).then_some(used));
                entry.command.uses.push(used);
            }
            distinct(&mut entry.command.uses);
        }
        self.answers.learn(new.iter().flat_map(|(entry, _)| &entry.command.uses).copied(), files);
        removed.iter().for_each(|path| _ = self.stamps.remove(path));
        for &path in new.iter().flat_map(|(entry, _)| &entry.command.outputs) {
            self.stamps.extend(files.stat(self.answers.path(path)).map(|stat| (path, stat.stamp)));
        }
        self.past.add(new, &removed);
    }

    /// Returns the uses that have changed, sorted.
    fn renew_work(&mut self, files: &Files) -> Vec<Use> {
        let mut changed = self.answers.renew_work(&std::mem::take(&mut self.touched), files);
        changed.sort_unstable();
        self.past.outdate(&changed);
        changed
    }

    /// Says what a round's outcome is worth, and removes what was made from files that have changed.
    pub fn review(&mut self, ending: Ending, is_clean: bool, files: &Files) -> Result<Ruling> {
        if is_clean {
            self.past.absolve();
        }
        let leftover = if ending == Ending::Succeeded { self.sweep_bazel_out(files)? } else { None };
        if let Some(why) = self.void_because(files) {
            return Ok(if ending == Ending::Stopped { Ruling::Stands } else { Ruling::Clean(why) });
        }
        // Each command that must run again, and the one that is the cause.
        let (past, states) = (&self.past, self.past.states());
        let cause = |(index, entry): (usize, &Entry)| match states[index] {
            State::Stale(cause) if !entry.command.outputs.is_empty() => Some((index, cause)),
            _ => (entry.doubt.is_some() || (!entry.command.results.is_empty() && !past.is_new(index)))
                .then_some((index, index)),
        };
        let stale: Vec<(usize, usize)> = past.entries().iter().enumerate().filter_map(cause).collect();
        let decisive: Vec<(usize, usize)> = match ending {
            Ending::Succeeded => stale.clone(),
            Ending::Failed => self.behind_failure(&stale),
            Ending::Stopped => Vec::new(),
        };
        let is_past_help = |(index, _): &&(usize, usize)| past.entries()[*index].doubt == Some(Doubt::Discarded);
        let ruling = match (decisive.iter().find(|it| !is_past_help(it)), decisive.iter().find(is_past_help)) {
            (Some((_, cause)), _) => Ruling::Again(self.describe(*cause, files)),
            (None, Some((_, cause))) => {
                Ruling::Clean(format!("{}, and the build did not run it again", self.describe(*cause, files)))
            }
            (None, None) => leftover.map_or(Ruling::Stands, Ruling::Again),
        };

        let mut doomed: Vec<usize> = stale.iter().map(|(index, _)| *index).collect();
        if ending == Ending::Succeeded {
            doomed.extend(past.guards(&doomed));
        } else {
            doomed.extend(self.unfinished());
        }
        doomed.retain(|&index| {
            !matches!(past.entries()[index].command.part, Part::Step | Part::Make | Part::Ninja | Part::Bazel)
        });
        // What only writes into `$out` has nothing to lose, and gets its turn once the rest succeeds.
        doomed.retain(|&index| {
            let command = &past.entries()[index].command;
            !command.outputs.is_empty()
                || command.has_failed
                || (ending == Ending::Succeeded && !command.results.is_empty())
        });
        doomed.into_iter().try_for_each(|index| self.discard(index, files))?;
        Ok(ruling)
    }

    /// Those of the `stale` commands that may have made this round fail.
    fn behind_failure(&self, stale: &[(usize, usize)]) -> Vec<(usize, usize)> {
        let entries = self.past.entries();
        let mut behind = Vec::new();
        for culprit in self.past.culprits() {
            let suppliers = self.past.suppliers(culprit);
            let is_behind = |(index, _): &&(usize, usize)| match entries[culprit].command.part {
                Part::Job | Part::Step => suppliers.contains(index),
                // It may have no rule for a file that was removed.
                Part::Make | Part::Ninja => entries[*index].doubt == Some(Doubt::Discarded),
                Part::Script | Part::Informant => !entries[*index].command.outputs.is_empty(),
                Part::Bazel => false,
            };
            behind.extend(stale.iter().filter(is_behind).filter(|(index, _)| !entries[*index].command.has_failed));
        }
        behind
    }

    /// The jobs that a failure or a stop cut short. make would take what they left for finished.
    fn unfinished(&self) -> Vec<usize> {
        let entries = self.past.entries();
        let is_job = |index: &usize| entries[*index].command.part == Part::Job;
        let is_cut = |&index: &usize| self.past.is_new(index) && entries[index].command.has_failed;
        let mut jobs: Vec<usize> = (0..entries.len()).filter(is_job).filter(is_cut).collect();
        // A recipe's last line may fail when its target is made already. Nothing would ever run that line again.
        let is_under_make =
            |index: &usize| self.past.starter(*index).is_some_and(|it| entries[it].command.part == Part::Make);
        let last = jobs.iter().copied().rfind(is_under_make);
        jobs.retain(|&index| !entries[index].command.outputs.is_empty() || Some(index) == last);
        jobs
    }

    /// Bazel looks at the outputs of every action that the targets need, so any other is an earlier build's. Returns
    /// a reason for another round if a script has had the chance to copy one.
    fn sweep_bazel_out(&mut self, files: &Files) -> Result<Option<String>> {
        let Some(known) = self.known_to_bazel.take() else { return Ok(None) };
        let path = |id: &PathId| self.answers.path(*id);
        let trees: Set<&[u8]> = known.iter().filter_map(|id| runfiles_tree(path(id))).collect();
        let is_leftover = |id: &PathId| {
            is_bazel_output(path(id))
                && !known.contains(id)
                && runfiles_tree(path(id)).is_none_or(|tree| !trees.contains(tree))
        };
        let mut leftovers = Vec::new();
        for index in (0..self.past.entries().len()).filter(|&index| !self.past.is_new(index)).collect::<Vec<_>>() {
            let entry = self.past.entry_mut(index);
            if entry.command.part == Part::Bazel {
                leftovers.extend(entry.command.outputs.extract_if(.., |id| is_leftover(id)));
            } else if !entry.command.outputs.is_empty() && entry.command.outputs.iter().all(is_leftover) {
                leftovers.append(&mut entry.command.outputs);
                entry.doubt = None;
            }
        }
        self.remove(&leftovers, files)?;
        for place in leftovers.iter().filter_map(|&id| files.removable(self.answers.path(id))) {
            let above = place.ancestors().skip(1).take_while(|folder| !folder.ends_with("bin"));
            above.into_iter().find(|folder| std::fs::remove_dir(folder).is_err());
        }
        let is_copied = self.past.entries().iter().any(|entry| !entry.command.results.is_empty());
        Ok(leftovers.first().filter(|_| is_copied).map(|&id| format!("{} is no longer built", self.answers.path(id))))
    }

    /// Forgets all that no later run can ask about.
    pub fn tidy(&mut self) {
        self.past.prune();
        let mut is_needed = vec![false; self.answers.most_uses()];
        self.past
            .entries()
            .iter()
            .flat_map(|entry| &entry.command.uses)
            .for_each(|used| is_needed[used.index()] = true);
        self.answers.retain(|used| is_needed[used.index()]);
    }
}

/// From one step's numbers for paths to the history's. Most of the paths that a step meets are never kept.
struct Renumbering<'a> {
    answers: &'a mut Answers,
    paths: &'a [Bytes],
    ids: Vec<Option<PathId>>,
}

impl Renumbering<'_> {
    fn of(&mut self, id: PathId) -> PathId {
        *self.ids[id as usize].get_or_insert_with(|| self.answers.id(self.paths[id as usize].clone()))
    }

    fn of_all(&mut self, ids: impl IntoIterator<Item = PathId>) -> Vec<PathId> {
        let mut ids = ids.into_iter().map(|id| self.of(id)).collect();
        distinct(&mut ids);
        ids
    }
}

/// What counts of a use, for a command of this part. The pair says whether the source has the path, and whether the
/// step has written to it.
fn reduce(used: Use, part: Part, path: &[u8], (is_source, is_written): (bool, bool)) -> Option<Use> {
    let query = match (used.origin(), used.query()) {
        (Origin::Source, _) if !is_source => Query::Kind,
        (Origin::Work, query) if is_source && !is_written && query != Query::Names => return None,
        (Origin::Work, _) if part == Part::Ninja && !path.ends_with(b".ninja") => return None,
        // The others look at a build folder to learn how far the build has come, which is no input.
        (Origin::Work, query) if part != Part::Job && query != Query::Content => return None,
        // They ask for a file's time, and get its size with it.
        (_, Query::Size) if part != Part::Job => Query::Kind,
        (_, query) => query,
    };
    Some(Use::new(used.path(), used.origin(), query))
}

/// A driver's own files are its own affair, but for those of Bazel's that kiln may have to remove.
fn is_worth_keeping(part: Part, output: &[u8]) -> bool {
    match part {
        Part::Make | Part::Ninja => false,
        Part::Bazel => is_marker(output) || is_bazel_output(output),
        _ => true,
    }
}

fn is_marker(path: &[u8]) -> bool {
    path.ends_with(b".marker") && Bytes::split(path).0.ends_with(b"/external")
}

/// Whether it lies in a `bazel-out/CONFIGURATION/bin`.
fn is_bazel_output(path: &[u8]) -> bool {
    let mut names = path.split(|&byte| byte == b'/').skip_while(|name| *name != b"bazel-out");
    names.nth(2) == Some(b"bin") && names.next().is_some()
}

/// The `NAME.runfiles` folder that a path lies in. Bazel looks only at its manifest.
fn runfiles_tree(path: &[u8]) -> Option<&[u8]> {
    Bytes::folders_above(path).find(|folder| folder.ends_with(b".runfiles"))
}
