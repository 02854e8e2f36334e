//! The loop's side of the built-in plugin and the DRA driver.
//!
//! They have a thread of their own, so that no pass keeps the kubelet waiting. It starts with the
//! first offer that needs it.

use std::sync::Arc;
use std::thread;

use tokio::sync::{mpsc, watch};

use super::pass::Agent;
use crate::cluster::Access;
use crate::host::Host;
use crate::model::{Claim, Code, Finding, Offer};
use crate::{dra, plugin};

pub struct Desk {
    offer: watch::Sender<Arc<Offer>>,
    access: watch::Sender<Option<Access>>,
    plugin_news: (mpsc::UnboundedSender<plugin::News>, mpsc::UnboundedReceiver<plugin::News>),
    dra_news: (mpsc::UnboundedSender<dra::News>, mpsc::UnboundedReceiver<dra::News>),
    has_thread: bool,
    plugin_troubles: Vec<Finding>,
    dra_troubles: Vec<Finding>,
    /// Recorded, and answered once a pass has brought the CDI specs up to date.
    prepared: Vec<(Claim, dra::Receipt<Claim>)>,
    unprepared: Vec<dra::Receipt<()>>,
}

pub enum News {
    Plugin(plugin::News),
    Dra(dra::News),
}

/// What the loop must do about a piece of news.
#[derive(PartialEq, Eq)]
pub enum Sequel {
    Nothing,
    Pass,
    CheckSlices,
}

impl Desk {
    pub fn new() -> Self {
        Self {
            offer: watch::Sender::default(),
            access: watch::Sender::default(),
            plugin_news: mpsc::unbounded_channel(),
            dra_news: mpsc::unbounded_channel(),
            has_thread: false,
            plugin_troubles: Vec::new(),
            dra_troubles: Vec::new(),
            prepared: Vec::new(),
            unprepared: Vec::new(),
        }
    }

    pub fn use_access(&self, access: Access) {
        self.access.send_replace(Some(access));
    }

    pub fn announce(&mut self, host: &Host, offer: Offer) {
        let needs_thread = !self.has_thread && !offer.sockets().is_empty();
        self.offer.send_replace(Arc::new(offer));
        if needs_thread {
            let failure = self.start(host.clone()).err();
            self.has_thread = failure.is_none();
            self.plugin_troubles = Vec::from_iter(failure.map(|error| {
                let fix = "raise the process's limits on open files, threads and memory";
                Code::StartFailed.error(format!("cannot serve the kubelet: {error}"), fix)
            }));
        }
    }

    fn start(&self, host: Host) -> std::io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (offers, access) = (self.offer.subscribe(), self.access.subscribe());
        let (plugin_news, dra_news) = (self.plugin_news.0.clone(), self.dra_news.0.clone());
        let (started, has_started) = std::sync::mpsc::channel::<()>();
        let serve = move || {
            drop(started);
            let plugin = plugin::serve(&host, offers.clone(), plugin_news);
            let driver = dra::serve(&host, offers, access, dra_news);
            runtime.block_on(async { tokio::join!(plugin, driver) });
        };
        thread::Builder::new().name("kubelet".into()).spawn(serve)?;
        // A new thread may be queued on this core, behind the rest of the pass.
        has_started.recv().ok();
        Ok(())
    }

    pub fn findings(&self) -> impl Iterator<Item = Finding> {
        self.plugin_troubles.iter().chain(&self.dra_troubles).cloned()
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> News {
        tokio::select! {
            Some(news) = self.plugin_news.1.recv() => News::Plugin(news),
            Some(news) = self.dra_news.1.recv() => News::Dra(news),
            else => std::future::pending().await,
        }
    }

    pub fn take(&mut self, news: News, agent: &mut Agent) -> Sequel {
        match news {
            News::Plugin(plugin::News::Granted(devices, _receipt)) => {
                agent.memory.witness.granted(devices);
                // The next pass reports a failure.
                agent.memory.save(&agent.host).ok();
                return Sequel::Nothing;
            }
            News::Plugin(plugin::News::Free { resource, ids }) => {
                agent.memory.witness.found_free(&resource, &ids);
                return Sequel::Nothing;
            }
            News::Dra(dra::News::Registered) => return Sequel::CheckSlices,
            News::Plugin(plugin::News::Troubles(findings)) => self.plugin_troubles = findings,
            News::Plugin(plugin::News::RivalMayBeGone) => {}
            News::Dra(dra::News::Troubles(findings)) => self.dra_troubles = findings,
            News::Dra(dra::News::Prepare { uid, allocated, receipt }) => {
                match agent.prepare(&uid, allocated) {
                    Ok(claim) => self.prepared.push((claim, receipt)),
                    Err(error) => drop(receipt.send(Err(error))),
                }
            }
            News::Dra(dra::News::Unprepare { uid, receipt }) => match agent.unprepare(&[uid]) {
                Ok(()) => self.unprepared.push(receipt),
                Err(error) => drop(receipt.send(Err(error))),
            },
        }
        Sequel::Pass
    }

    /// Call after each pass.
    pub fn answer(&mut self, agent: &Agent) {
        for (claim, receipt) in self.prepared.drain(..) {
            receipt.send(agent.check_prepared(&claim).map(|()| claim)).ok();
        }
        self.unprepared.drain(..).for_each(|receipt| drop(receipt.send(Ok(()))));
    }
}
