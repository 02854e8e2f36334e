//! Which container runtime the kubelet uses, and whether that applies CDI specs.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use tokio::time::timeout;
use toml::de::{DeTable, DeValue};

use super::socket::{channel, connect};
use crate::containers::Process;
use crate::host::{FileStamp, Host};
use crate::model::Runtime;
use crate::model::text::plain;

mod api {
    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
}

const CRI_O_SOCKET: &str = "/run/crio/crio.sock";
/// A distribution's own containerd comes first, since the host may run another for Docker.
pub const RUNTIME_SOCKETS: [&str; 5] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/containerd/containerd.sock",
    CRI_O_SOCKET,
];
const CONTAINERD_CONFIGS: [&str; 3] = [
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/etc/containerd/config.toml",
];
/// The table of `enable_cdi` in version 2 of containerd's configuration, and in later ones.
const CRI_TABLES: [&str; 2] = ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];
/// A healthy runtime responds in a few milliseconds.
const TIME_LIMIT: Duration = Duration::from_millis(500);
const CRI_O: Runtime = Runtime { is_cri_o: true, has_cdi: Some(true), is_in_doubt: false };

/// These stamps change when a runtime restarts, as it must to take a new configuration.
pub fn runtime_stamps(host: &Host) -> [Option<FileStamp>; RUNTIME_SOCKETS.len()] {
    RUNTIME_SOCKETS.map(|socket| host.stamp(socket))
}

/// Asks the runtime itself. Returns `None` if none answers in time.
pub async fn ask_runtime(host: &Host) -> Option<Runtime> {
    let first_answer = async {
        for socket in socket_of_kubelet(host).into_iter().chain(RUNTIME_SOCKETS.map(PathBuf::from))
        {
            // Most of these sockets are absent, and Docker's containerd has no CRI.
            if let Ok(runtime) = query(host, &socket).await {
                return Some(runtime);
            }
        }
        None
    };
    timeout(TIME_LIMIT, first_answer).await.ok()?
}

fn socket_of_kubelet(host: &Host) -> Option<PathBuf> {
    let kubelets = Process::all(host).into_iter().filter(|(name, _)| name == "kubelet");
    let mut trusted = kubelets.filter(|(_, process)| process.is_trusted());
    let endpoint = trusted.find_map(|(_, process)| process.flag("container-runtime-endpoint"))?;
    Some(endpoint.trim_start_matches("unix://").into())
}

async fn query(host: &Host, socket: &Path) -> io::Result<Runtime> {
    let channel = channel(connect(host, socket)?.stream).await?;
    let mut client = api::runtime_service_client::RuntimeServiceClient::new(channel);
    let version = client.version(api::VersionRequest {}).await.map_err(io::Error::other)?;
    let has_cdi = match version.get_ref().runtime_name.as_str() {
        "cri-o" => return Ok(CRI_O),
        "containerd" => {
            let status = client
                .status(api::StatusRequest { verbose: true })
                .await
                .map_err(io::Error::other)?;
            status.get_ref().info.get("config").and_then(|config| cdi_in_status(config))
        }
        _ => None,
    };
    Ok(Runtime { has_cdi, ..Runtime::default() })
}

/// From containerd 2.3 a null stands for the default. 1.6 has no CDI and lacks the key, and is
/// known by a key that 2.0 has moved elsewhere.
fn cdi_in_status(config: &str) -> Option<bool> {
    let config: Value = serde_json::from_str(config).ok()?;
    match config.get("enableCDI") {
        Some(value) => Some(value.as_bool().unwrap_or(true)),
        None => config.get("streamServerPort").map(|_| false),
    }
}

/// Returns what the files show of a runtime that does not answer, as before it has started.
pub fn runtime_by_files(host: &Host) -> Runtime {
    if host.exists(CRI_O_SOCKET) {
        return CRI_O;
    }
    let config = CONTAINERD_CONFIGS.into_iter().find_map(|file| host.attribute(file).ok()?);
    Runtime { has_cdi: config.and_then(|text| cdi_in_config(&plain(&text))), ..Runtime::default() }
}

/// Without the key the default counts, which a file of version 2 does not show.
fn cdi_in_config(text: &str) -> Option<bool> {
    let config = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let in_table = |table| {
        config
            .get("plugins")?
            .get_ref()
            .get(table)?
            .get_ref()
            .get("enable_cdi")?
            .get_ref()
            .as_bool()
    };
    let version = config
        .get("version")
        .and_then(|version| version.get_ref().as_integer()?.as_str().parse::<u32>().ok());
    CRI_TABLES.into_iter().find_map(in_table).or((version >= Some(3)).then_some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cdi_is_on_off_or_unknown_by_the_configuration() {
        let [old, new] = CRI_TABLES.map(|table| format!("[plugins.'{table}']\nenable_cdi"));
        for (text, has_cdi) in [
            (format!("version = 2\n{old} = false"), Some(false)),
            (format!("version = 2\n{old} = true"), Some(true)),
            (format!("version = 3\n{new} = false"), Some(false)),
            ("version = 3\n# enable_cdi = false".into(), Some(true)),
            ("version = 2".into(), None),
            ("enable_cdi =".into(), None),
        ] {
            assert_eq!(cdi_in_config(&text), has_cdi, "{text}");
        }
    }

    #[test]
    fn each_containerd_has_its_own_way_to_say_it() {
        for (config, has_cdi) in [
            (r#"{"enableCDI": false}"#, Some(false)),
            (r#"{"enableCDI": null}"#, Some(true)),
            (r#"{"streamServerPort": "0"}"#, Some(false)),
            ("{}", None),
        ] {
            assert_eq!(cdi_in_status(config), has_cdi, "{config}");
        }
    }
}
