//! The kubelet's side of the DRA API.

use std::thread::sleep;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint};

use super::background::Background;
use crate::hosts::Host;

mod api {
    include!(concat!(env!("OUT_DIR"), "/k8s.io.kubelet.pkg.apis.dra.v1.rs"));
}

mod health {
    include!(concat!(env!("OUT_DIR"), "/v1alpha1.rs"));
}

type Client = api::dra_plugin_client::DraPluginClient<Channel>;

pub struct Driver(Client, Background, Channel);

impl Driver {
    pub fn connect(host: &Host, kubelet_root: &str) -> Self {
        let socket = host.path(&format!("{kubelet_root}/plugins_registry/gpushare.io@reg.sock"));
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).unwrap();
        let background = Background::start();
        let attempt = |_| {
            background.run(endpoint.connect()).map_err(|_| sleep(Duration::from_millis(2))).ok()
        };
        let channel = (0..20_000).find_map(attempt).unwrap();
        Self(Client::new(channel.clone()), background, channel)
    }

    /// Prepares the claims, and returns the CDI devices or the error of each.
    pub fn prepare<const N: usize>(&self, claims: [&str; N]) -> [Result<String, String>; N] {
        let response = self
            .1
            .run(self.0.clone().node_prepare_resources(api::NodePrepareResourcesRequest {
                claims: names(&claims),
            }))
            .unwrap();
        claims.map(|claim| {
            let api::NodePrepareResourceResponse { devices, error } =
                &response.get_ref().claims[&format!("uid-{claim}")];
            let cdi_devices: Vec<_> =
                devices.iter().flat_map(|device| device.cdi_device_ids.clone()).collect();
            if error.is_empty() { Ok(cdi_devices.join(" ")) } else { Err(error.clone()) }
        })
    }

    /// Returns a function that waits for the next report, which has a line for each device.
    pub fn watch_health(&self) -> impl FnMut() -> Vec<String> {
        let mut client =
            health::dra_resource_health_client::DraResourceHealthClient::new(self.2.clone());
        let response =
            self.1.run(client.node_watch_resources(health::NodeWatchResourcesRequest {}));
        let mut stream = response.unwrap().into_inner();
        let line = |report: &health::DeviceHealth| {
            let health::DeviceIdentifier { pool_name, device_name } =
                report.device.as_ref().unwrap();
            format!(
                "{pool_name} {device_name} {} {}",
                report.health().as_str_name(),
                report.message
            )
        };
        move || self.1.run(stream.message()).unwrap().unwrap().devices.iter().map(line).collect()
    }

    pub fn unprepare(&self, claim: &str) {
        assert_eq!(self.try_unprepare(claim), Ok(()));
    }

    pub fn try_unprepare(&self, claim: &str) -> Result<(), String> {
        let response = self
            .1
            .run(self.0.clone().node_unprepare_resources(api::NodeUnprepareResourcesRequest {
                claims: names(&[claim]),
            }))
            .unwrap();
        let error = &response.get_ref().claims[&format!("uid-{claim}")].error;
        if error.is_empty() { Ok(()) } else { Err(error.clone()) }
    }
}

fn names(claims: &[&str]) -> Vec<api::Claim> {
    let name = |name: &&str| api::Claim {
        namespace: "team".into(),
        uid: format!("uid-{name}"),
        name: (*name).into(),
    };
    claims.iter().map(name).collect()
}
