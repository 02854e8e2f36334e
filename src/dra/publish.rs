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

pub async fn publish(server: &Server, wanted: &[Slice]) -> Result<Standing, Failure> {
    let node = server.node();
    let mut stored = server.slices().await?;
    let (mut objects, mut owner, mut writes) = (Vec::new(), None, 0);
    for slice in wanted {
        let name = Value::from(slice::name(node, slice.gpu));
        let old = stored.extract_if(.., |it| it.pointer("/metadata/name") == Some(&name)).next();
        writes += usize::from(!old.as_ref().is_some_and(|old| slice.is_stored_as(old)));
        objects.push(match old {
            Some(old) if slice.is_stored_as(&old) => old,
            Some(old) => {
                let generation = old.pointer("/spec/pool/generation").and_then(Value::as_u64);
                let spec = slice.spec(node, generation.unwrap_or(0).saturating_add(1));
                server.replace_slice(&old, spec).await?
            }
            None => {
                // With its Node as the owner, a slice goes when that does.
                if owner.is_none() {
                    owner = Some(server.owner_reference().await?);
                }
                let metadata = json!({"name": name, "ownerReferences": [owner]});
                server.create_slice(metadata, slice.spec(node, 1)).await?
            }
        });
    }
    for stale in &stored {
        server.delete_slice(stale).await?;
    }
    if let changed @ 1.. = writes + stored.len() {
        info!("Node {node}: {} changed", counted(changed, "ResourceSlice"));
    }
    Ok(Standing::of(&objects))
}
