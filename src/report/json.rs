//! The JSON that scripts rely on: keys are only ever added. What is unknown is null.

use serde_json::{Value, json};

use crate::model::{Allotment, Change, Entry, Snapshot};

/// `changes` is the plan of a dry run.
pub fn json(snapshot: &Snapshot, changes: Option<&[Change]>) -> String {
    let mut report = json!({
        "gpus": snapshot.shares.allotments.iter().map(gpu).collect::<Value>(),
        "skipped": snapshot.shares.skipped,
        "findings": snapshot.findings,
    });
    if let (Some(changes), Some(report)) = (changes, report.as_object_mut()) {
        report.insert("changes".into(), changes.iter().map(change).collect());
    }
    format!("{report:#}\n")
}

fn gpu(allotment: &Allotment) -> Value {
    let gpu = &allotment.gpu;
    json!({
        "id": gpu.id,
        "vendor": gpu.vendor,
        "pci": gpu.id.pci,
        "partition": gpu.id.partition,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "memory_bytes": gpu.memory_bytes,
        "numa_node": gpu.numa_node,
        "integrated": gpu.integrated,
        "nodes": gpu.nodes.iter().map(|node| node.to_string_lossy()).collect::<Value>(),
        "healthy": allotment.healthy,
        "shares": allotment.count,
        "advertise": allotment.advertise,
        "resource": allotment.resource(),
        // Only the kubelet knows these two, and the agent does not ask it.
        "advertised": null,
        "holders": null,
    })
}

fn change(change: &Change) -> Value {
    let side = |entry: &Option<Entry>| match entry {
        None => Value::Null,
        Some(Entry::Folder) => json!({"type": "folder"}),
        Some(Entry::Link(target)) => json!({"type": "link", "target": target.to_string_lossy()}),
        Some(Entry::File(bytes)) => {
            json!({"type": "file", "content": String::from_utf8_lossy(bytes)})
        }
        Some(Entry::Other) => json!({"type": "other"}),
    };
    let path = change.path.to_string_lossy();
    json!({"path": path, "before": side(&change.before), "after": side(&change.after)})
}
