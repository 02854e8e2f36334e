//! The edits with which the built-in plugin gives a container its GPUs.

use std::collections::BTreeSet;

use super::lists::DeviceLists;
use super::refusal::{Refusal, Scattered};
use crate::model::text::listed;
use crate::model::{ContainerEdits, GpuFiles, Libraries, Runtime, ShareId, SharedGpu, cdi};
use crate::policy::GpuRequest;

/// Returns the response to Allocate. In `lists`, the last holders of `ids` must have released them.
pub fn allocate(
    lists: &DeviceLists,
    resource: &str,
    ids: &[String],
    runtime: Runtime,
) -> Result<ContainerEdits, Refusal> {
    let mut shares = BTreeSet::new();
    for id in ids {
        let device =
            lists.device(resource, id).ok_or_else(|| Refusal::no_such_device(resource, id))?;
        if let Some(cause) = lists.unhealthy_reason(device) {
            return Err(Refusal::Unhealthy { id: id.clone(), cause });
        }
        if device.phase.is_retiring() {
            return Err(Refusal::Retiring(id.clone()));
        }
        shares.extend(device.share);
    }
    if ids.is_empty() {
        return Err(Refusal::Empty(resource.into()));
    }
    if shares.is_empty() {
        return Ok(edits(lists, runtime, &lists.monitored().collect::<Vec<_>>(), &shares, None));
    }
    let has_share = |shared: &&SharedGpu| shares.iter().any(|share| share.gpu == shared.gpu.id);
    let gpus: Vec<_> = lists.shared_gpus.values().filter(has_share).collect();
    let share_bytes = gpus.iter().find_map(|shared| shared.share_bytes);
    if share_bytes.is_some() && gpus.len() > 1 {
        let gpus = listed(gpus.iter().map(|shared| shared.gpu.id));
        return Err(Scattered::OverGpus { gpus }.into());
    }
    Ok(edits(lists, runtime, &gpus, &shares, share_bytes.map(|bytes| bytes * shares.len() as u64)))
}

/// Device nodes serve a runtime without CDI. With CDI, a replayed response also gets current names.
fn edits(
    lists: &DeviceLists,
    runtime: Runtime,
    shared_gpus: &[&SharedGpu],
    shares: &BTreeSet<ShareId>,
    memory_bytes: Option<u64>,
) -> ContainerEdits {
    let gpus: Vec<_> = shared_gpus.iter().map(|shared| &shared.gpu).collect();
    let mut request = GpuRequest::default();
    for gpu in &gpus {
        let shares_of_gpu = shares.iter().copied().filter(|share| share.gpu == gpu.id);
        request.add(gpu.id, shares_of_gpu, memory_bytes);
    }
    let mut edits = ContainerEdits { variables: request.variables(&[]), ..Default::default() };
    // Since 2.3, a containerd that has CDI off fails a container that names a CDI device.
    let has_spec = lists.provisioned.as_ref().is_some_and(|files| files.has_cdi_spec);
    edits.cdi_devices = match has_spec && !runtime.lacks_cdi() {
        false => Vec::new(),
        true if shares.is_empty() => vec![cdi::gpu(cdi::ALL)],
        true => gpus.iter().map(|gpu| cdi::gpu(gpu.id)).collect(),
    };
    let has_cdi = !edits.cdi_devices.is_empty();
    let needs_vendor_runtime = |files: &GpuFiles| match files.libraries {
        Libraries::Mounts(_) => false,
        Libraries::CdiEdits(_) => !has_cdi,
        Libraries::External | Libraries::Awaited => true,
    };
    edits.variables.extend(request.runtime_variables(
        &[],
        &gpus,
        &lists.driver_files,
        needs_vendor_runtime,
    ));
    // CRI-O refuses a privileged container a device whose path differs from the host's, unless that
    // comes by CDI. A kubelet before 1.29 passes CDI devices on only as an annotation.
    if runtime.is_cri_o && has_cdi {
        edits.annotations.insert(annotation(shares), edits.cdi_devices.join(","));
        return edits;
    }
    for files in gpus.iter().map(|gpu| lists.driver_files.of(gpu)) {
        let nodes = files.nodes.iter().filter_map(|node| Some((node, node.open_node()?)));
        for (node, host_path) in nodes {
            edits.nodes.entry(node.container.clone()).or_insert(host_path);
        }
        if let Libraries::Mounts(mounts) = &files.libraries {
            edits.mounts.clone_from(mounts);
        }
    }
    edits
}

/// A container may ask for several resources, whose annotations must not replace each other.
fn annotation(shares: &BTreeSet<ShareId>) -> String {
    format!("cdi.k8s.io/gpushare_{}", shares.first().map_or(cdi::ALL.into(), ShareId::to_string))
}
