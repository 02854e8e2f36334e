//! The built-in device plugin: it serves an [`Offer`] to the kubelet, on a socket per resource.

mod post;
mod service;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::sleep_until;

use crate::host::Host;
use crate::model::{DeviceName, Finding, Offer, PLUGIN_SOCKETS};
use crate::watch::{Lookout, or_never};
use post::Post;

mod api {
    include!(concat!(env!("OUT_DIR"), "/v1beta1.rs"));
}

/// What the plugin tells the agent's loop.
pub enum News {
    /// The answer waits until the sender is dropped.
    Granted(Vec<DeviceName>, oneshot::Sender<()>),
    Free {
        resource: String,
        ids: Vec<String>,
    },
    Troubles(Vec<Finding>),
    RivalMayBeGone,
}

/// It watches the kubelet's folder by itself, so that no pass delays a registration: a kubelet
/// that starts fails the pods of a plugin that is late.
pub async fn serve(
    host: &Host,
    mut offers: watch::Receiver<Arc<Offer>>,
    news: mpsc::UnboundedSender<News>,
) {
    let mut posts: BTreeMap<String, Post> = BTreeMap::new();
    let (mut lookout, streams) = (Lookout::default(), Arc::new(Notify::new()));
    let mut troubles = Vec::new();
    loop {
        let offer = Arc::clone(&offers.borrow_and_update());
        lookout.aim(host, (!offer.resources.is_empty()).then_some(PLUGIN_SOCKETS.as_ref()));
        for resource in offer.resources.keys() {
            posts.entry(resource.clone()).or_insert_with(|| Post::new(resource, &news, &streams));
        }
        for post in posts.values_mut() {
            post.tend(host, &offer).await;
        }
        posts.retain(|resource, _| offer.resources.contains_key(resource));

        let now: Vec<_> = posts.values().filter_map(Post::finding).collect();
        if std::mem::replace(&mut troubles, now) != troubles {
            news.send(News::Troubles(troubles.clone())).ok();
        }
        tokio::select! {
            changed = offers.changed() => if changed.is_err() { return },
            () = lookout.change() => {}
            () = streams.notified() => {}
            () = or_never(posts.values().filter_map(Post::due_at).min().map(sleep_until)) => {}
        }
    }
}
