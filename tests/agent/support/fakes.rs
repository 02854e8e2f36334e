//! Stand-ins for NVML and for the stock plugins, built from `tests/agent/c`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use super::SOCKETS;
use crate::hosts::Host;
use crate::peers::emulated;

fn compile(compiler: &str, source: &str, name: &str, flags: &[&str]) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/agent/c").join(source);
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    // The result is renamed into place, since another test process may be running the last build.
    let temporary = directory.join(format!("{name}.{}", std::process::id()));
    let mut cc = Command::new(compiler);
    cc.args(["-Wall", "-Wextra", "-Werror"]).args(flags).arg(source).arg("-o").arg(&temporary);
    assert!(cc.status().unwrap().success());
    fs::rename(temporary, directory.join(name)).unwrap();
    directory.join(name)
}

pub struct Nvml<'a>(&'a Host);

impl<'a> Nvml<'a> {
    pub fn install(host: &'a Host, directory: &str, mode: &str) -> Self {
        static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
            let compiler = if emulated().is_some() { "aarch64-linux-gnu-gcc" } else { "cc" };
            compile(compiler, "nvml.c", &format!("nvml-{compiler}.so"), &["-shared", "-fPIC"])
        });
        let nvml = Self(host);
        nvml.set(mode);
        host.write(&format!("{directory}/libnvidia-ml.so.550"), fs::read(&*LIBRARY).unwrap());
        // The target is absolute, so that the symlink works only if it is resolved inside the root.
        host.link(
            &format!("{directory}/libnvidia-ml.so.1"),
            format!("{directory}/libnvidia-ml.so.550"),
        );
        nvml
    }

    /// Sets how the stand-in behaves, and forgets the calls so far.
    pub fn set(&self, mode: &str) {
        self.0.write("/nvml", format!("{mode}\n"));
    }

    /// The ids of the processes that have loaded the library.
    pub fn callers(&self) -> Vec<u32> {
        self.0.read("/nvml").unwrap().lines().filter_map(|line| line.parse().ok()).collect()
    }
}

pub struct Plugin(Child);

impl Plugin {
    /// GKE's plugin has no socket until the driver is there. Until then, the agent finds it by its
    /// executable's name.
    pub fn gke(host: &Host, socket: Option<&str>) -> Self {
        Self::visible(host, Self::program("nvidia-gpu-device-plugin"), socket)
    }

    /// Starts any other process that the agent finds by its executable's name.
    pub fn named(host: &Host, name: &'static str, arguments: &[&str]) -> Self {
        let mut command = Self::program(name);
        command.args(arguments);
        Self::visible(host, command, None)
    }

    fn visible(host: &Host, command: Command, socket: Option<&str>) -> Self {
        let plugin = Self::start(host, command, socket);
        host.link(&plugin.proc(""), plugin.proc(""));
        plugin
    }

    pub fn nvidia(host: &Host, config_file: Option<&Path>) -> Self {
        let mut command = Self::program("plugin");
        command.envs(config_file.map(|file| ("CONFIG_FILE", file)));
        Self::start(host, command, Some("nvidia-gpu.sock"))
    }

    /// Starts NVIDIA's plugin. The host's /proc shows it in a container with an empty root, and
    /// with these variables.
    pub fn nvidia_in_container(host: &Host, variables: &[&str]) -> Self {
        let plugin = Self::nvidia(host, None);
        host.link(&plugin.proc("/stat"), plugin.proc("/stat"));
        host.write(&plugin.proc("/cmdline"), "nvidia-device-plugin\0");
        host.write(&plugin.proc("/environ"), variables.join("\0") + "\0");
        host.directory(&plugin.proc("/root/dev"));
        plugin
    }

    /// Starts ROCm's plugin. The host's /proc shows it in a container, which has the agent's view
    /// of sysfs mounted if `has_view` is set.
    pub fn rocm(host: &Host, has_view: bool) -> Self {
        let plugin = Self::start(host, Self::program("plugin"), Some("amd.com_gpu"));
        host.link(&plugin.proc("/stat"), plugin.proc("/stat"));
        host.directory(&plugin.proc("/root/sys/module/amdgpu/drivers"));
        if has_view {
            let view = host.path("/var/lib/gpushare/plugins/rocm/amdgpu/drivers");
            host.link(&plugin.proc("/root/sys/module/amdgpu/drivers"), view);
        }
        plugin
    }

    pub fn intel(host: &Host, arguments: &[&str]) -> Self {
        let mut command = Self::program("plugin");
        command.args(arguments);
        Self::start(host, command, Some("gpu.intel.com-i915.sock"))
    }

    fn program(name: &'static str) -> Command {
        static PROGRAMS: Mutex<BTreeMap<&str, PathBuf>> = Mutex::new(BTreeMap::new());
        Command::new(
            PROGRAMS
                .lock()
                .unwrap()
                .entry(name)
                .or_insert_with(|| compile("cc", "plugin.c", name, &[])),
        )
    }

    fn start(host: &Host, mut command: Command, socket: Option<&str>) -> Self {
        host.directory(SOCKETS);
        if let Some(socket) = socket {
            host.remove(&format!("{SOCKETS}/{socket}"));
            command.env("FAKE_SOCKET", socket);
        }
        command.env_remove("NVIDIA_VISIBLE_DEVICES").current_dir(host.path(SOCKETS));
        let mut plugin =
            Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        assert_eq!(plugin.signals(), "");
        plugin
    }

    pub fn proc(&self, file: &str) -> String {
        format!("/proc/{}{file}", self.0.id())
    }

    /// The signals that the plugin has received since the last call.
    pub fn signals(&mut self) -> String {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.ends_with('\n'), "the plugin has ended");
        line.trim().into()
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
