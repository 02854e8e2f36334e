//! What the API server should hold for this node, and one trip to make it so.

use tracing::info;

use crate::cluster::{Access, Failure, Server};
use crate::config::Settings;
use crate::dra::{self, Slice, Standing};
use crate::model::text::counted;
use crate::model::{Claims, Code, Finding, Labels, Published};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parcel {
    access: Access,
    labels: Option<Labels>,
    slices: Option<Vec<Slice>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Delivery {
    pub findings: Vec<Finding>,
    /// `None` if that is not known.
    pub published: Option<Published>,
    /// The UIDs of prepared claims that have been deleted.
    pub deleted_claims: Vec<String>,
}

pub fn access(settings: &Settings) -> Access {
    Access::new(&settings.kubeconfigs, settings.node_name.as_deref())
}

impl Parcel {
    /// `None` if there is no reason to use the network.
    pub fn new(settings: &Settings, labels: &Labels, slices: Option<Vec<Slice>>) -> Option<Self> {
        let labels = settings.node_labels.then(|| labels.clone());
        (labels.is_some() || slices.is_some()).then(|| Self {
            access: access(settings),
            labels,
            slices,
        })
    }

    /// `doubted` are prepared claims that a kubelet may have forgotten to unprepare.
    pub async fn deliver(self, doubted: Claims) -> Delivery {
        let Self { access, labels, slices } = self;
        let mut delivery = Delivery::default();
        if let Some(slices) = slices {
            let errand = async move |server: &Server| {
                Ok((dra::publish(server, &slices).await?, deleted(server, doubted).await))
            };
            let outcome = access.clone().visit(errand).await;
            delivery.learn(outcome.as_ref().map(|(standing, _)| standing), &access.node);
            delivery.deleted_claims = outcome.map(|(_, deleted)| deleted).unwrap_or_default();
        }
        if let Some(labels) = labels {
            delivery.findings.extend(set_labels(access, labels).await);
        }
        delivery
    }
}

impl Delivery {
    pub fn learn(&mut self, standing: Result<&Standing, &Failure>, node: &str) {
        self.published = standing.ok().map(|standing| standing.published.clone());
        self.findings.extend(match standing {
            Ok(standing) => standing.finding.clone(),
            Err(failure) => {
                let consequence = format!("the ResourceSlices of Node {node} may be out of date");
                Some(failure.finding(Code::SlicesNotPublished, &consequence))
            }
        });
    }
}

async fn set_labels(access: Access, labels: Labels) -> Option<Finding> {
    let node = access.node.clone();
    match access.visit(async move |server| server.set_labels(&labels).await).await {
        Ok(done) => {
            if !done.changes.is_empty() {
                info!("Node {node}: {} changed", counted(done.changes.len(), "label"));
            }
            done.finding()
        }
        Err(failure) => {
            let consequence = format!("the labels of Node {node} cannot be changed");
            Some(failure.finding(Code::LabelsNotSet, &consequence))
        }
    }
}

async fn deleted(server: &Server, claims: Claims) -> Vec<String> {
    let mut deleted = Vec::new();
    for (uid, claim) in claims {
        let is_deleted = match server.claim(&claim.namespace, &claim.name).await {
            Ok(object) => object.pointer("/metadata/uid").is_some_and(|now| *now != *uid),
            Err(failure) => matches!(failure, Failure::NotFound(_)),
        };
        deleted.extend(is_deleted.then_some(uid));
    }
    deleted
}
