//! Applying a plan to the host.
//!
//! The ledger is written ahead of what it records, so a kill at any point loses nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use super::{FILES, Ledger, Plan, StoredLedger, ledger, nodes, nvidia_links};
use crate::host::{self, Durability, Host, TEMP_NAME};
use crate::model::{Change, Code, Entry, Finding, Output, PluginInput};

#[derive(Debug, Default)]
pub struct Applied<'a> {
    pub made: Vec<&'a Change>,
    pub failed: BTreeSet<Output>,
    pub is_ledger_unsaved: bool,
    pub findings: Vec<Finding>,
    /// What the ledger should now hold, even if it could not be written. `None` if it is unusable.
    pub ledger: Option<Ledger>,
}

/// `known` is what the plan was made from: the stored ledger or, if that is lost, a copy.
pub fn apply<'a>(
    host: &Host,
    plan: &'a Plan,
    stored: &StoredLedger,
    known: &Ledger,
) -> Applied<'a> {
    let mut after = plan.ledger.clone();
    let mut during = known.spanning(&after);
    if during != Ledger::default() || plan.changes.iter().any(|change| change.after.is_some()) {
        after.directories.extend(missing_system_directories(host, plan));
        during.directories.clone_from(&after.directories);
    }
    // An unusable ledger was reported when it was loaded, and is never overwritten.
    let on_disk = stored.clone().ok().map(Option::unwrap_or_default);
    let mut writer = LedgerWriter { host, on_disk, failure: None };

    let mut applied = Applied::default();
    let mut errors: BTreeMap<Output, host::Error> = BTreeMap::new();
    let mut has_parents = BTreeSet::new();
    for change in &plan.changes {
        let output = change.output;
        // These two are recognised by path and target, so they need not wait for a slow disk.
        if !matches!(output, Output::Aliases | Output::NvidiaLinks) {
            writer.record(&during);
        }
        // A foreign file needs the ledger's record, and no symlinks left to multiply its count.
        let is_blocked = writer.failure.is_some() || errors.contains_key(&Output::NvidiaLinks);
        if output.is_foreign_file() && is_blocked && !plan.ledger.gke_config.is_empty() {
            applied.failed.insert(output);
            continue;
        }
        let needs_parents = change.after.is_some() && has_parents.insert(output);
        let parents = if needs_parents { host.make_parents(&change.path) } else { Ok(()) };
        match parents.and_then(|()| make(host, change)) {
            Ok(()) => applied.made.push(change),
            Err(error) => {
                errors.entry(output).or_insert(error);
                // A sync can fail after its rename, and the plugin must still be reloaded.
                if host.entry(&change.path).is_ok_and(|entry| entry == change.after) {
                    applied.made.push(change);
                }
            }
        }
    }
    applied.failed.extend(errors.keys());
    let ledger = if applied.failed.is_empty() { after } else { during };
    writer.record(&ledger);
    applied.ledger = stored.is_ok().then_some(ledger);
    applied.is_ledger_unsaved = writer.failure.is_some();
    applied.findings.extend(writer.failure.map(|error| write_failed("ledger", &error)));
    applied.findings.extend(errors.iter().map(|(output, error)| write_failed(output, error)));
    applied
}

/// The ledger on disk, written only when it would change.
struct LedgerWriter<'a> {
    host: &'a Host,
    /// The stored ledger, or `None` if it cannot be used.
    on_disk: Option<Ledger>,
    failure: Option<host::Error>,
}

impl LedgerWriter<'_> {
    fn record(&mut self, ledger: &Ledger) {
        if self.failure.is_none() && self.on_disk.as_ref().is_some_and(|stored| stored != ledger) {
            self.failure = ledger.save(self.host).err();
            self.on_disk = Some(ledger.clone());
        }
    }
}

fn make(host: &Host, change: &Change) -> host::Result<()> {
    let Change { output, path, before, after } = change;
    let refuse = |cause: &str| Err(host::Error::new("change", path, io::Error::other(cause)));
    // Others write here too: the driver may just have put a real node where our symlink was.
    let is_link = matches!(output, Output::NvidiaLinks | Output::CharLinks);
    if (is_link || output.is_foreign_file()) && host.entry(path)? != *before {
        return refuse("another program changed it during the reconcile");
    }
    if let (Output::NvidiaLinks, Some(Entry::Symlink(target))) = (output, after)
        && host.entry(path.with_file_name(target))?.is_none()
    {
        return refuse("the alias that it would lead to is missing");
    }
    let durability = if output.is_foreign_file() { Durability::Synced } else { Durability::Cached };
    // A rename replaces anything but a directory, and by anything but a directory.
    if let (Some(before), Some(after)) = (before, after)
        && before.is_directory() != after.is_directory()
    {
        host.remove(path)?;
    }
    match after {
        None | Some(Entry::Other) => host.remove(path),
        Some(Entry::Directory) => host.make_directory(path),
        Some(Entry::PrivateDirectory) => host.make_private_directory(path),
        Some(Entry::OpenNode(number)) => host.make_open_node(path, *number),
        Some(Entry::File(content)) => host.write(path, content, durability),
        Some(Entry::Symlink(target)) if before.is_none() => host.make_symlink(path, target),
        Some(Entry::Symlink(target)) => host.replace_symlink(path, target),
    }
}

fn missing_system_directories(host: &Host, plan: &Plan) -> Vec<PathBuf> {
    let mut outputs = BTreeSet::new();
    let writes = plan.changes.iter().filter(|change| change.after.is_some());
    let firsts = writes.filter(|change| outputs.insert(change.output));
    let paths = firsts.map(|change| change.path.as_path()).chain([Path::new(ledger::FILE)]);
    let missing = paths.flat_map(|path| host.missing_directories(path));
    missing.filter(|directory| !host::is_own(directory)).collect()
}

/// Removes the temporary files that a killed run can leave beside any file or symlink.
pub fn remove_temp_files(host: &Host, inputs: &[&PluginInput]) {
    let files = FILES.into_iter().chain(inputs.iter().map(|input| input.path)).map(PathBuf::from);
    for file in files.chain([nvidia_links::path(0), Path::new(nodes::CHAR_LINKS).join("0:0")]) {
        // A temporary file that cannot be removed does no harm.
        host.remove(&file.with_file_name(TEMP_NAME)).ok();
    }
}

/// Finishes `clean`: removes the directories that the agent made and, if nothing is left to undo,
/// the ledger.
pub fn remove_ledger_and_directories(
    host: &Host,
    ledger: &Ledger,
    inputs: &[&PluginInput],
    is_complete: bool,
) -> host::Result<()> {
    let above_inputs = inputs.iter().flat_map(|input| Path::new(input.path).ancestors().skip(1));
    let own = above_inputs.filter(|directory| host::is_own(directory));
    let directories =
        BTreeSet::from_iter(ledger.directories.iter().map(PathBuf::as_path).chain(own));
    let remove_directories =
        || directories.iter().rev().for_each(|path| host.remove_directory_if_empty(path));
    // This runs twice: the ledger must outlast the directories that it lists, but is in some.
    remove_directories();
    if is_complete {
        host.remove(Path::new(ledger::FILE))?;
        remove_directories();
    }
    Ok(())
}

pub fn write_failed(what: impl Display, error: &host::Error) -> Finding {
    Code::WriteFailed.error(format!("{what}: {error}"), error.fix())
}
