//! The kubelet's calls. Each claim has its own result, so a bad one fails alone.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use super::{News, Receipt, allocation, slice};
use crate::cluster::Access;
use crate::model::text::printable;
use crate::model::{Claim, DOMAIN, Offer, cdi};
use api::dra_plugin_server::{DraPlugin, DraPluginServer};
use registration::registration_server::{Registration, RegistrationServer};

mod api {
    include!(concat!(env!("OUT_DIR"), "/k8s.io.kubelet.pkg.apis.dra.v1.rs"));
}

mod registration {
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.rs"));
}

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Service {
    pub offers: watch::Receiver<Arc<Offer>>,
    pub access: watch::Receiver<Option<Access>>,
    pub news: mpsc::UnboundedSender<News>,
    /// The kubelet's last word on the registration.
    pub verdict: watch::Sender<Option<Result<(), String>>>,
}

impl Service {
    pub fn routes(&self) -> Routes {
        Routes::new(DraPluginServer::new(self.clone()))
            .add_service(RegistrationServer::new(self.clone()))
    }

    async fn ask<T>(&self, news: impl FnOnce(Receipt<T>) -> News) -> Result<T, String> {
        let (receipt, answer) = oneshot::channel();
        self.news.send(news(receipt)).ok();
        answer.await.unwrap_or_else(|_| Err("the agent is stopping".into()))
    }

    async fn allocated(
        &self,
        api::ClaimName { namespace, uid, name }: api::ClaimName,
    ) -> Result<Claim, String> {
        let access = self.access.borrow().clone().ok_or("the agent is starting")?;
        let node = access.node.clone();
        let object = access.visit(async move |server| server.claim(&namespace, &name).await).await;
        let offered: Vec<_> =
            slice::offered(self.offers.borrow().allotments.values()).map(|it| it.gpu.id).collect();
        allocation::read(
            &object.map_err(|it| format!("cannot read the claim: {it}"))?,
            &uid,
            &node,
            &offered,
        )
    }
}

#[tonic::async_trait]
impl DraPlugin for Service {
    async fn node_prepare_resources(
        &self,
        request: Request<api::ClaimNames>,
    ) -> Reply<api::Preparations> {
        let mut reply = api::Preparations::default();
        for name in request.into_inner().claims {
            let (uid, allocated) = (name.uid.clone(), self.allocated(name.clone()).await);
            let preparation = match self
                .ask(|receipt| News::Prepare { uid, allocated, receipt })
                .await
            {
                Ok(claim) => {
                    api::Preparation { devices: devices(&name.uid, claim), error: String::new() }
                }
                Err(error) => {
                    let text =
                        format!("cannot prepare claim {}/{}: {error}", name.namespace, name.name);
                    warn!("{}", printable(&text));
                    api::Preparation { devices: Vec::new(), error }
                }
            };
            reply.by_uid.insert(name.uid, preparation);
        }
        Ok(Response::new(reply))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<api::ClaimNames>,
    ) -> Reply<api::Releases> {
        let mut reply = api::Releases::default();
        for api::ClaimName { uid, .. } in request.into_inner().claims {
            let error =
                self.ask(|receipt| News::Unprepare { uid: uid.clone(), receipt }).await.err();
            reply.by_uid.insert(uid, api::Release { error: error.unwrap_or_default() });
        }
        Ok(Response::new(reply))
    }
}

/// The kubelet keeps these names across a reboot. They hold no node's number.
fn devices(uid: &str, claim: Claim) -> Vec<api::Device> {
    let devices = claim.devices.into_iter().enumerate().map(|(position, claimed)| api::Device {
        // The kubelet knows a subrequest by its parent's name.
        requests: claimed.request.split('/').take(1).map(Into::into).collect(),
        pool: claimed.pool,
        name: claimed.gpu.to_string(),
        cdi_devices: vec![
            cdi::gpu(claimed.gpu),
            format!("{}={}", cdi::CLAIM_KIND, cdi::claimed(uid, position)),
        ],
        share_id: claimed.allocation,
    });
    devices.collect()
}

#[tonic::async_trait]
impl Registration for Service {
    /// Without an endpoint, the kubelet calls the driver on this same socket.
    async fn get_info(&self, _: Request<registration::Empty>) -> Reply<registration::Info> {
        Ok(Response::new(registration::Info {
            kind: "DRAPlugin".into(),
            name: DOMAIN.into(),
            endpoint: String::new(),
            services: vec!["v1.DRAPlugin".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::Verdict>,
    ) -> Reply<registration::Empty> {
        let registration::Verdict { is_registered, error } = request.into_inner();
        if is_registered {
            info!("registered the DRA driver {DOMAIN} with the kubelet");
            self.news.send(News::Registered).ok();
        }
        self.verdict.send_replace(Some(if is_registered { Ok(()) } else { Err(error) }));
        Ok(Response::new(registration::Empty {}))
    }
}
