//! This Node, and its labels.

use std::collections::BTreeMap;

use hyper::Method;
use serde_json::{Value, json};

use super::{FIELD_MANAGER, Failure, Server};
use crate::model::label::{self, NVIDIA_CONFIG, NVIDIA_ENTRY_PREFIX};
use crate::model::{Code, Finding, Labels};

/// What it takes for a Node to carry the wanted labels.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Relabelling {
    /// `None` removes a label.
    pub changes: BTreeMap<String, Option<String>>,
    /// Someone else's choice of a config for NVIDIA's plugin, which stays.
    foreign_config: Option<String>,
}

impl Server {
    pub async fn compare_labels(&self, wanted: &Labels) -> Result<Relabelling, Failure> {
        Ok(Relabelling::new(&self.get(&self.node_path()).await?, wanted))
    }

    /// Writes nothing if the Node has them already.
    pub async fn set_labels(&self, wanted: &Labels) -> Result<Relabelling, Failure> {
        let relabelling = self.compare_labels(wanted).await?;
        if !relabelling.changes.is_empty() {
            let patch = json!({"metadata": {"labels": relabelling.changes}});
            self.call(Method::PATCH, &self.node_path(), Some(patch)).await?;
        }
        Ok(relabelling)
    }

    pub async fn owner_reference(&self) -> Result<Value, Failure> {
        let uid = self.get(&self.node_path()).await?.pointer("/metadata/uid").cloned();
        Ok(
            json!({"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": uid, "controller": true}),
        )
    }

    fn node_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.node)
    }
}

impl Relabelling {
    fn new(node: &Value, wanted: &Labels) -> Self {
        let labels = node.pointer("/metadata/labels").and_then(Value::as_object).into_iter();
        let standing: BTreeMap<_, _> = labels
            .flatten()
            .filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
            .collect();
        let config = standing.get(NVIDIA_CONFIG).copied();
        let foreign_config = config.filter(|entry| !entry.starts_with(NVIDIA_ENTRY_PREFIX));

        let is_ours = |key: &str| {
            label::is_own(key) || (key == NVIDIA_CONFIG && was_written_by_us(node, key))
        };
        let unwanted = standing.keys().filter(|key| is_ours(key) && !wanted.contains_key(**key));
        let differing = wanted.iter().filter(|(key, value)| {
            standing.get(key.as_str()) != Some(&value.as_str())
                && (*key != NVIDIA_CONFIG || foreign_config.is_none())
        });
        let set = differing.map(|(key, value)| (key.clone(), Some(value.clone())));
        Self {
            changes: unwanted.map(|key| (key.to_string(), None)).chain(set).collect(),
            foreign_config: foreign_config
                .filter(|_| wanted.contains_key(NVIDIA_CONFIG))
                .map(Into::into),
        }
    }

    pub fn finding(&self) -> Option<Finding> {
        let entry = self.foreign_config.as_ref()?;
        Some(Code::LabelsNotSet.warning(
            format!("the Node keeps someone else's label {NVIDIA_CONFIG}={entry}"),
            format!("to hand it to the agent: kubectl label node NAME {NVIDIA_CONFIG}-"),
        ))
    }
}

fn was_written_by_us(node: &Value, key: &str) -> bool {
    let authors = node.pointer("/metadata/managedFields").and_then(Value::as_array).into_iter();
    let ours = authors.flatten().filter(|it| it.get("manager") == Some(&FIELD_MANAGER.into()));
    let mut written = ours.filter_map(|it| it.pointer("/fieldsV1/f:metadata/f:labels"));
    written.any(|labels| labels.get(format!("f:{key}")).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relabel(standing: Value, author: &str, wanted: Value) -> (Value, bool) {
        let fields = json!({"f:metadata": {"f:labels": {format!("f:{NVIDIA_CONFIG}"): {}}}});
        let authors = json!([{"manager": author, "fieldsV1": fields}]);
        let node = json!({"metadata": {"labels": standing, "managedFields": authors}});
        let relabelling = Relabelling::new(&node, &serde_json::from_value(wanted).unwrap());
        (json!(relabelling.changes), relabelling.finding().is_some())
    }

    #[test]
    fn nvidias_key_is_removed_only_if_the_agent_set_it() {
        let standing = || json!({NVIDIA_CONFIG: "gpushare-8"});
        assert_eq!(relabel(standing(), FIELD_MANAGER, json!({})).0, json!({NVIDIA_CONFIG: null}));
        assert_eq!(relabel(standing(), "kubectl-label", json!({})).0, json!({}));
    }

    #[test]
    fn nvidias_key_is_not_taken_from_another_config() {
        let wanted = || json!({NVIDIA_CONFIG: "gpushare-4"});
        let after = |entry| relabel(json!({NVIDIA_CONFIG: entry}), "kubectl-label", wanted());
        assert_eq!(after("a100-mig"), (json!({}), true));
        assert_eq!(after("gpushare-8"), (wanted(), false));
    }
}
