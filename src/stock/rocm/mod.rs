//! ROCm's device plugin, which is shown a view of sysfs with an entry for each share.

mod plan;
mod view;

use std::path::Path;

use super::findings::patch_command;
use super::{InputPlanner, Limit, StockPlugin, Tracer, trace};
use crate::config::Settings;
use crate::containers::Process;
use crate::host::Host;
use crate::model::{
    Device, DeviceName, Gpu, PciAddress, Plugin, PluginInput, PluginProcess, PluginSpec, SharedGpu,
    Vendor, VisibleGpus,
};

const VIEW: &str = "/var/lib/gpushare/plugins/rocm";
const PATCH: &str = include_str!("../../../packaging/rocm-plugin-patch.json");

const SPEC: Plugin = &PluginSpec {
    key: "rocm",
    name: "ROCm's device plugin",
    vendor: Some(Vendor::Amd),
    socket_prefix: "amd.com_",
    executable: Some("k8s-device-plugin"),
    input: Some(&PluginInput { path: VIEW, name: "ROCm plugin view", kind: view::KIND }),
    has_count_per_gpu: true,
    ..PluginSpec::DEFAULT
};

pub struct Rocm;

impl StockPlugin for Rocm {
    fn spec(&self) -> Plugin {
        SPEC
    }

    /// Its ids are the names of the view's entries.
    fn trace(&self, name: &DeviceName, tracer: &Tracer) -> Option<Device> {
        name.resource.strip_prefix("amd.com/")?;
        let (entry, replica) = trace::split_replica(&name.id, "-share");
        let gpu = gpu_of_entry(entry, tracer);
        // After a boot the GPU may still wait for its driver.
        let is_an_entry = entry.contains("amdgpu_xcp") || entry.parse::<PciAddress>().is_ok();
        (gpu.is_some() || is_an_entry).then(|| trace::device(SPEC, name, gpu, replica))
    }

    fn resource_of_socket(&self, socket: &str) -> Option<String> {
        Some(socket.replacen('_', "/", 1))
    }

    fn resource_of_gpu(&self, _: &Gpu) -> Option<String> {
        Some("amd.com/gpu".into())
    }

    fn inspect(&self, host: &Host, process: &Process, found: &mut PluginProcess) {
        let view = host.locate(Path::new(VIEW).join("amdgpu/drivers"));
        let drivers = Path::new("/sys/module/amdgpu/drivers");
        let is_mounted = view.is_ok_and(|view| process.sees(drivers, &view));
        found.reads_input = process.has_own_root().map(|_| is_mounted);
        found.has_stale_mount = !is_mounted && process.has_deleted_mount(drivers);
        found.may_be_other_program = found.reads_input != Some(true);
        if found.reads_input != Some(false) {
            found.visible_gpus = VisibleGpus::Unknown;
        }
    }

    fn plan(&self, planner: &mut InputPlanner) {
        plan::plan(planner);
    }

    fn patch_advice(&self, _: &Settings) -> Option<String> {
        Some(patch_command("amdgpu-device-plugin-daemonset", PATCH))
    }

    fn limit(&self, gpus: &[&SharedGpu]) -> Option<Limit> {
        let what = "fills one GPU with pods before it uses the next";
        let advice = "keep the count as low as one GPU can bear".into();
        (gpus.len() > 1).then_some(Limit { what, advice })
    }
}

fn gpu_of_entry<'a>(entry: &str, tracer: &'a Tracer) -> Option<&'a Gpu> {
    let Some(start) = entry.find("amdgpu_xcp") else {
        // The view puts a second domain before one that is wider than four digits.
        let unprefixed = entry.trim_start_matches("0000:");
        let pci: PciAddress = entry.parse().or_else(|_| unprefixed.parse()).ok()?;
        return tracer.find(|gpu| gpu.id.pci == pci && gpu.partition_directory.is_none());
    };
    let device = entry.get(start..)?;
    // Comparing paths by their components would take most of the time on a large node.
    let is_its = |path: &Path| path.as_os_str().as_encoded_bytes().ends_with(device.as_bytes());
    tracer.find(|gpu| gpu.partition_directory.as_deref().is_some_and(is_its))
}
