//! A plan as a diff.

use std::time::Duration;

use similar::TextDiff;

use crate::model::text::printable;
use crate::model::{Change, Entry};

pub fn diff(changes: &[Change]) -> String {
    if changes.is_empty() {
        return "Nothing to change.\n".into();
    }
    let mut lines = Vec::new();
    for group in changes.chunk_by(|a, b| a.output == b.output) {
        lines.extend(group.first().map(|first| format!("# {}", first.output)));
        // A folder is only worth a line where there is nothing else to show.
        let only_folders = group.iter().all(Change::is_of_a_folder);
        lines.extend(
            group.iter().filter(|it| only_folders || !it.is_of_a_folder()).flat_map(describe),
        );
        lines.push(String::new());
    }
    lines.push("This was a dry run: nothing was changed.".into());
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn describe(change: &Change) -> Vec<String> {
    let heading = |sign, entry: &Entry| match entry {
        Entry::Folder | Entry::PrivateFolder => format!("{sign} {}/", change.path.display()),
        Entry::Link(target) => format!("{sign} {} -> {}", change.path.display(), target.display()),
        Entry::File(_) | Entry::Twin(_) | Entry::Other => {
            format!("{sign} {}", change.path.display())
        }
    };
    let mut lines = match (&change.before, &change.after) {
        (Some(Entry::File(_)), Some(after @ Entry::File(_))) => vec![heading('~', after)],
        (before, after) => {
            let before = before.iter().map(|entry| heading('-', entry));
            before.chain(after.iter().map(|entry| heading('+', entry))).collect()
        }
    };
    let [old, new] = [&change.before, &change.after].map(|side| match side {
        Some(Entry::File(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
        _ => String::new(),
    });
    let content = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&old, &new);
    lines.extend(
        content.iter_all_changes().map(|it| format!("    {} {}", it.tag(), it.value().trim_end())),
    );
    lines
}
