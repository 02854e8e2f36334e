//! What the chart's hooks and the clean-up manifests run.

use super::reply::{Context, Reply, work_text};
use crate::agent::{self, Ending};
use crate::model::text::counted;

pub async fn clean_node(context: &Context, agents: &str) -> Reply {
    let Ending { snapshot, work } =
        agent::clean_once_gone(&context.host, &context.sources, agents).await;
    context.report(&snapshot, work_text(&work))
}

pub async fn await_nodes(cleaners: &str) -> Reply {
    Reply::new(format!("Cleaned {}.\n", counted(agent::await_cleaners(cleaners).await, "node")))
}
