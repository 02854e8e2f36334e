//! Compares what one release has stored with what the next has made of it.

use std::fs;

use serde_json::Value;

/// A JSON file as it was at one time.
pub struct Snapshot {
    file: &'static str,
    content: Value,
}

impl Snapshot {
    pub fn of(file: &'static str) -> Self {
        Self { file, content: read(file) }
    }

    /// Checks that the file still has every value, except those with one of these `keys` in their path.
    #[track_caller]
    pub fn assert_kept_but_for(&self, keys: &[&str]) {
        let mut losses = losses("", &self.content, &read(self.file));
        losses.retain(|(path, _)| !keys.iter().any(|key| path.contains(key)));
        assert_eq!(losses, [], "{} has lost these", self.file);
    }
}

fn read(file: &str) -> Value {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("{file}: {error}")).parse().unwrap()
}

/// Each value of `before` that `after` lacks or has changed, with its path. `after` may have more.
fn losses(path: &str, before: &Value, after: &Value) -> Vec<(String, Value)> {
    match (before, after) {
        (Value::Object(before), Value::Object(_)) => before
            .iter()
            .flat_map(|(key, value)| losses(&format!("{path}/{key}"), value, &after[key]))
            .collect(),
        (Value::Array(before), Value::Array(after)) => before
            .iter()
            .filter(|item| !after.iter().any(|other| losses(path, item, other).is_empty()))
            .map(|item| (path.into(), item.clone()))
            .collect(),
        _ if before == after || before.is_null() => Vec::new(),
        _ => vec![(path.into(), before.clone())],
    }
}
