use super::args::{Form, LabelFormat};
use super::reply::{Context, Reply};
use crate::agent::{self, Inspection, Refusal, Settle};
use crate::provision::labels;

pub async fn run(context: &Context, format: LabelFormat) -> Result<Reply, Refusal> {
    let Inspection { settings, snapshot, .. } =
        agent::inspect(&context.host, &context.sources, Settle::AsLastPass).await?;
    let (labels, _) = labels::wanted(&snapshot.shares, settings.nvidia_config_label);
    Ok(Reply::new(match (context.form, format) {
        (Form::Json, _) => format!("{:#}\n", serde_json::json!(labels)),
        (Form::Text, LabelFormat::Nfd) => labels::for_nfd(&labels),
        (Form::Text, LabelFormat::Kubelet) => labels::for_kubelet(&labels) + "\n",
    }))
}
