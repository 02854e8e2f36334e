//! Planning the files that are the agent's from first line to last.

use std::path::{Path, PathBuf};

use super::Planner;
use super::holds::{offer_of, settle};
use crate::model::{Code, Entry, Output, Replicas, StockPlugin};
use crate::provision::{labels, nvidia};

const NVIDIA: StockPlugin = StockPlugin::Nvidia;

/// One such file as it stands.
pub(super) struct OwnFile<'a> {
    output: Output,
    path: &'static str,
    standing: Option<&'a Entry>,
    /// `None` if it is someone else's. An absent file is ours, and empty.
    text: Option<&'a str>,
}

impl<'a> Planner<'a> {
    pub(super) fn nvidia_config(&mut self) {
        let (output, path) = (Output::NvidiaConfig, StockPlugin::NVIDIA_INPUT);
        let Some(standing) = self.readable(output, &self.found.nvidia_config) else { return };
        let file = self.own_file(output, path, standing.as_ref(), nvidia::is_ours);
        let wanted = match self.request.shares.nvidia_replicas {
            Replicas::Each(count) => Some(count),
            Replicas::Undecided => return,
            Replicas::Unwanted => None,
        };
        // The pods of a plugin that is known not to read the file lose nothing when it goes.
        let plugins = self.request.plugins;
        let is_unread = plugins.runs(NVIDIA) && plugins.readers(NVIDIA).next().is_none();
        let holders =
            if is_unread && wanted.is_none() { Vec::new() } else { self.holders_of(NVIDIA) };

        let current = offer_of(nvidia::replicas(file.text.unwrap_or_default()));
        let (offer, hurt) = settle(wanted.and_then(offer_of), current, &holders);
        self.hold_back(output, hurt);
        let is_ours = file.standing.is_some() && file.text.is_some();
        let count = match (offer, wanted) {
            (None, None) => (is_ours && self.is_still_read(NVIDIA, path)).then_some(1),
            _ => offer.or(Some(1)),
        };
        self.fingerprint(NVIDIA, &count);
        self.will_offer(NVIDIA, offer);
        self.put(file, count.map(nvidia::config));
    }

    pub(super) fn labels(&mut self) {
        self.plan.labels = labels::of_gpus(self.request.shares);
        let standing = self.readable(Output::Labels, &self.found.labels);
        let file = standing
            .map(|it| self.own_file(Output::Labels, labels::FILE, it.as_ref(), labels::is_ours));
        let current = file.as_ref().and_then(|file| labels::nvidia_config_in(file.text?));
        let config = self.nvidia_config_label(current);
        self.plan.labels.extend(config.map(labels::nvidia_config));
        if let Some(file) = file {
            let content =
                (!self.plan.labels.is_empty()).then(|| labels::for_nfd(&self.plan.labels));
            self.put(file, content);
        }
    }

    /// For NVIDIA's Helm chart the label is the input, and so it waits for pods as a file does.
    fn nvidia_config_label(&mut self, current: Option<u32>) -> Option<u32> {
        let wanted = match self.request.shares.nvidia_replicas {
            _ if !self.request.nvidia_config_label => None,
            Replicas::Unwanted => None,
            Replicas::Undecided => return current,
            Replicas::Each(count) if nvidia::CONFIG_MAP_COUNTS.contains(&count) => Some(count),
            // A label that names a missing entry would leave the node without any GPUs.
            Replicas::Each(count) => {
                self.plan.findings.push(Code::LabelCountUnlisted.warning(
                    format!("the ConfigMap has no entry for {count} shares, so no label picks one"),
                    format!("use one of these counts: {:?}", nvidia::CONFIG_MAP_COUNTS),
                ));
                None
            }
        };
        let holders = self.holders_of(NVIDIA);
        let (offer, hurt) = settle(wanted.and_then(offer_of), current.and_then(offer_of), &holders);
        let label = match offer {
            _ if hurt.is_empty() => wanted,
            Some(needed) => nvidia::CONFIG_MAP_COUNTS.into_iter().find(|count| *count >= needed),
            None => current,
        };
        self.hold_back(Output::Labels, hurt);
        label
    }

    pub(super) fn own_file(
        &self,
        output: Output,
        path: &'static str,
        standing: Option<&'a Entry>,
        looks_ours: fn(&str) -> bool,
    ) -> OwnFile<'a> {
        let text = match standing {
            None => Some(""),
            Some(Entry::File(content)) => {
                let text = str::from_utf8(content).unwrap_or_default();
                (self.plan.ledger.files.contains(Path::new(path)) || looks_ours(text))
                    .then_some(text)
            }
            Some(_) => None,
        };
        OwnFile { output, path, standing, text }
    }

    pub(super) fn put(
        &mut self,
        OwnFile { output, path, standing, text }: OwnFile,
        content: Option<String>,
    ) {
        self.plan.ledger.files.remove(Path::new(path));
        if text.is_some() {
            self.plan.ledger.files.extend(content.as_ref().map(|_| PathBuf::from(path)));
            self.change(output, path, standing, content.map(|text| Entry::File(text.into())));
        } else if content.is_some() {
            self.plan.findings.push(Code::ForeignFile.error(
                format!("the {output} cannot be written: someone else's {path} is in the way"),
                format!("move {path} away"),
            ));
        }
    }
}
