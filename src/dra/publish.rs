//! Making the API server hold the wanted slices. What is as it should be is not written.

use serde_json::{Value, json};
use tracing::info;

use super::slice::{self, Slice};
use crate::cluster::{Failure, Server};
use crate::model::text::counted;
use crate::model::{Finding, Published};

/// What the API server holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Standing {
    pub published: Published,
    pub finding: Option<Finding>,
}

impl Standing {
    fn of(objects: &[Value]) -> Self {
        let unshared = objects.iter().filter(|object| slice::is_unshared(object));
        Self {
            published: objects.iter().filter_map(slice::offered_by).collect(),
            finding: slice::unshared(
                unshared.filter_map(slice::offered_by).map(|it| it.0).collect(),
            ),
        }
    }
}

pub async fn standing(server: &Server) -> Result<Standing, Failure> {
    Ok(Standing::of(&server.slices().await?))
}

/// One slice that is refused does not stop the others.
pub async fn publish(server: &Server, wanted: &[Slice]) -> Result<Standing, Failure> {
    let names: Vec<_> =
        wanted.iter().map(|it| Value::from(slice::name(server.node(), it.gpu))).collect();
    let name_of = |object: &Value| object.pointer("/metadata/name").cloned().unwrap_or_default();
    let mut stored = server.slices().await?;
    let (mut objects, mut owner, mut writes) = (Vec::new(), None, Vec::new());
    // First, since a slice may be stale because its GPU has failed.
    for stale in stored.extract_if(.., |it| !names.contains(&name_of(it))).collect::<Vec<_>>() {
        writes.push(server.delete_slice(&stale).await);
    }
    for (slice, name) in wanted.iter().zip(names) {
        let old = stored.extract_if(.., |object| name_of(object) == name).next();
        let written = match old {
            Some(old) if slice.is_stored_as(&old) => {
                objects.push(old);
                continue;
            }
            Some(old) => {
                let generation = old.pointer("/spec/pool/generation").and_then(Value::as_u64);
                let spec = slice.spec(server.node(), generation.unwrap_or(0).saturating_add(1));
                server.replace_slice(&old, spec).await
            }
            None => {
                // With its Node as the owner, a slice goes when that does.
                if owner.is_none() {
                    owner = Some(server.owner_reference().await?);
                }
                let metadata = json!({"name": name, "ownerReferences": [owner]});
                server.create_slice(metadata, slice.spec(server.node(), 1)).await
            }
        };
        writes.push(written.map(|object| objects.push(object)));
    }
    if let changed @ 1.. = writes.iter().flatten().count() {
        info!("Node {}: {} changed", server.node(), counted(changed, "ResourceSlice"));
    }
    writes.into_iter().collect::<Result<(), _>>().map(|()| Standing::of(&objects))
}
