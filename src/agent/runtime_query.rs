//! Asks the container runtime about itself, once each time that it starts.

use std::time::Duration;

use crate::config::Settings;
use crate::host::{FileStamp, Host};
use crate::kubelet::{ask_runtime, runtime_by_files, runtime_stamps};
use crate::model::Runtime;
use crate::watch::Backoff;

pub struct RuntimeQuery {
    /// The sockets' stamps at the last request.
    stamps: Vec<Option<FileStamp>>,
    /// The last answer, which stands while the runtime restarts.
    answer: Option<Runtime>,
    pub retry: Backoff,
}

impl RuntimeQuery {
    pub fn new() -> Self {
        let retry = Backoff::new(Duration::from_secs(1), Duration::from_secs(600));
        Self { stamps: Vec::new(), answer: None, retry }
    }

    /// The runtime matters only where the agent hands GPUs to it, and is otherwise left alone.
    pub async fn observe(&mut self, host: &Host, settings: &Settings) -> Runtime {
        let Some(host) = settings.may_hand_out_gpus().then(|| host.entire()).flatten() else {
            *self = Self::new();
            return Runtime::default();
        };
        let stamps = runtime_stamps(&host);
        let has_restarted = std::mem::replace(&mut self.stamps, stamps.into()) != stamps;
        if has_restarted {
            self.retry.reset();
        }
        if has_restarted || (self.retry.due_at.is_some() && self.retry.is_due()) {
            let answer = ask_runtime(&host).await;
            match answer {
                None if stamps.iter().any(Option::is_some) => self.retry.grow(),
                _ => self.retry.reset(),
            }
            self.answer = answer.or(self.answer.map(|last| Runtime { is_in_doubt: true, ..last }));
        }
        let is_in_doubt = self.retry.due_at.is_some();
        self.answer.unwrap_or_else(|| Runtime { is_in_doubt, ..runtime_by_files(&host) })
    }
}
