//! The extra `/dev/nvidiaN` names, for plugins that count them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use crate::model::text::{counted, listed};
use crate::model::{Code, Finding, Gpu, ShareId, SharedGpu, Tree};

pub const DIRECTORY: &str = "/dev";
/// The driver keeps these minors for its control nodes.
const CONTROL_MINORS: RangeInclusive<u32> = 248..=255;
const ADOPT: &str = "stop what makes them, and take them over with";

/// The share that each N has stood for in this boot. A pod may hold the name, so it is not given
/// to another GPU even after its symlink has gone.
pub type LinkNames = BTreeMap<u32, ShareId>;

/// What is at `/dev/nvidiaN`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Occupant {
    Ours(PathBuf),
    ForeignLink {
        target: PathBuf,
        /// The device node where it ends, unless its path leads through the agent's own symlinks.
        end: Option<PathBuf>,
    },
    Node,
}

impl Occupant {
    /// A symlink from a driver container's node to its own name on the host is no extra name.
    pub fn is_extra_name(&self, number: u32) -> bool {
        match self {
            Self::ForeignLink { end: Some(end), .. } => end.file_name() != path(number).file_name(),
            Self::ForeignLink { end: None, .. } | Self::Ours(_) => true,
            Self::Node => false,
        }
    }
}

pub type Occupants = BTreeMap<u32, Occupant>;

pub fn path(number: u32) -> PathBuf {
    Path::new(DIRECTORY).join(name(number))
}

fn name(number: u32) -> String {
    format!("nvidia{number}")
}

pub fn number(name: &str) -> Option<u32> {
    let digits = name.strip_prefix("nvidia")?;
    digits.parse().ok().filter(|number: &u32| number.to_string() == digits)
}

pub fn is_our_target(target: &Path) -> bool {
    target.as_os_str().as_encoded_bytes().starts_with(b"gpushare/")
}

pub fn share_of(target: &Path) -> Option<ShareId> {
    target.parent()?.file_name()?.to_str()?.parse().ok()
}

fn target(share: ShareId, gpu: &Gpu) -> Option<PathBuf> {
    Some(share.alias(gpu.nodes.first()?).strip_prefix("/dev").ok()?.into())
}

/// Returns the symlinks as if they were all that [`DIRECTORY`] has.
pub fn tree(links: &LinkNames, gpus: &[Gpu]) -> Tree {
    let link = |(&number, &share): (_, &ShareId)| {
        let gpu = gpus.iter().find(|gpu| gpu.id == share.gpu)?;
        Some((name(number), Tree::symlink(target(share, gpu)?)))
    };
    Tree::directory(links.iter().filter_map(link))
}

/// The names in /dev, and the minors that real GPUs may claim.
pub struct Dev<'a> {
    pub occupants: &'a Occupants,
    pub reserved: &'a BTreeSet<u32>,
}

impl Dev<'_> {
    /// Returns our symlinks and those being adopted, each with its `actual` target on the host.
    pub fn replaceable(&self, actual: &Occupants) -> Tree {
        let link = |(number, _)| match actual.get(&number)? {
            Occupant::Ours(target) | Occupant::ForeignLink { target, .. } => {
                Some((name(number), Tree::symlink(target)))
            }
            Occupant::Node => None,
        };
        Tree::directory(self.ours().filter_map(link))
    }

    pub fn has_own_links(&self) -> bool {
        self.ours().next().is_some()
    }

    /// Returns the occupants once each foreign symlink to one of `gpus` is ours, under the same
    /// name. A symlink that would have to give way at once stays foreign while a pod holds it.
    pub fn adopt<'a>(
        &self,
        gpus: impl Iterator<Item = &'a SharedGpu>,
        held: &BTreeSet<u32>,
        names: &LinkNames,
    ) -> Occupants {
        let mut occupants = self.occupants.clone();
        let mut taken = BTreeSet::from_iter(self.ours().filter_map(|(_, target)| share_of(target)));
        for shared in gpus {
            let mut links = self.foreign_links_to(shared);
            links.retain(|number| !(held.contains(number) && self.is_the_drivers(*number)));
            // Where there are more symlinks than shares, the ones in use are the ones to keep.
            links.sort_by_key(|number| !held.contains(number));
            for number in links {
                let earlier =
                    names.get(&number).copied().filter(|share| share.gpu == shared.gpu.id);
                let numbered = (1..u32::MAX).map(|index| shared.gpu.id.share(index));
                let share = earlier.into_iter().chain(numbered).find(|share| taken.insert(*share));
                let target = share.and_then(|share| target(share, &shared.gpu));
                occupants.extend(target.map(|target| (number, Occupant::Ours(target))));
            }
        }
        occupants
    }

    fn ours(&self) -> impl Iterator<Item = (u32, &PathBuf)> {
        self.occupants.iter().filter_map(|(number, occupant)| match occupant {
            Occupant::Ours(target) => Some((*number, target)),
            _ => None,
        })
    }

    pub fn foreign_links(&self) -> impl Iterator<Item = (u32, Option<&PathBuf>)> {
        self.occupants.iter().filter_map(|(&number, occupant)| {
            let Occupant::ForeignLink { end, .. } = occupant else { return None };
            occupant.is_extra_name(number).then_some((number, end.as_ref()))
        })
    }

    fn foreign_links_to(&self, shared: &SharedGpu) -> Vec<u32> {
        let ends_there = |end: &PathBuf| shared.gpu.nodes.contains(end);
        let links = self.foreign_links().filter(|(_, end)| end.is_some_and(ends_there));
        links.map(|(number, _)| number).collect()
    }

    fn is_the_drivers(&self, number: u32) -> bool {
        self.reserved.contains(&number) || CONTROL_MINORS.contains(&number)
    }

    fn may_take(&self, number: u32) -> bool {
        !self.is_the_drivers(number)
            && matches!(self.occupants.get(&number), None | Some(Occupant::Ours(_)))
    }

    /// Returns the symlinks for `gpus`. The real node is one share, and each foreign symlink too.
    pub fn wanted(&self, gpus: &[&SharedGpu], names: &mut LinkNames) -> LinkNames {
        names.extend(self.ours().filter_map(|(number, target)| Some((number, share_of(target)?))));
        names.retain(|number, _| self.may_take(*number));
        let exists = |number: &u32| self.occupants.contains_key(number);
        let mut named = BTreeMap::new();
        for (&number, &share) in names.iter().rev() {
            if exists(&number) || !named.contains_key(&share) {
                named.insert(share, number);
            }
        }
        let used: BTreeSet<u32> = names.keys().copied().collect();
        let mut free =
            (0..u32::MAX).filter(|number| self.may_take(*number) && !used.contains(number));

        let mut links = LinkNames::new();
        for shared in gpus {
            let mut shares: Vec<_> = shared.share_ids().skip(1).collect();
            shares.sort_by_key(|share| !named.get(share).is_some_and(exists));
            let taken = self.foreign_links_to(shared).len() + shared.held_in_other_modes as usize;
            shares.truncate(shares.len().saturating_sub(taken));
            for share in shares {
                let number = named.get(&share).copied().or_else(|| free.next());
                let Some(number) = number else { break };
                names.insert(number, share);
                links.insert(number, share);
            }
        }
        links
    }

    pub fn findings<'a>(&self, gpus: impl Iterator<Item = &'a SharedGpu>) -> Vec<Finding> {
        let paths =
            |numbers: &[u32]| listed(numbers.iter().map(|number| format!("/dev/nvidia{number}")));
        let mut findings = Vec::new();
        for shared in gpus {
            let links = self.foreign_links_to(shared);
            let (count, gpu) = (counted(links.len(), "link"), shared.gpu.id);
            let found = format!("GPU {gpu} has {count} of someone else's ({})", paths(&links));
            if links.len() >= shared.count as usize {
                let message =
                    format!("{found}, so it has more names than the {} wanted", shared.count);
                let flags = format!("--adopt-links --shares {}", links.len() + 1);
                let fix = format!("{ADOPT} `{flags}`; a lower count removes the free ones");
                findings.push(Code::ForeignLinks.warning(message, fix));
            } else if !links.is_empty() {
                let message = format!("{found}; each is kept and counts as a share");
                findings.push(Code::ForeignLinks.info(message, format!("{ADOPT} --adopt-links")));
            }
        }
        let mut stray = Vec::new();
        for (number, end) in self.foreign_links() {
            if self.reserved.contains(&number) {
                let link = format!("/dev/nvidia{number}");
                let message =
                    format!("{link} is someone else's symlink, and hides a real GPU's node");
                let fix = format!("stop what made it, then run `rm {link} && nvidia-smi`");
                findings.push(Code::NodeHidden.warning(message, fix));
            } else if end.is_none() {
                stray.push(number);
            }
        }
        if !stray.is_empty() {
            let problem = "someone else's symlinks do not lead straight to a GPU's node";
            let message = format!("{problem}, and are not counted: {}", paths(&stray));
            let fix = "remove them: a plugin that scans /dev offers them to pods";
            findings.push(Code::ForeignLinks.warning(message, fix));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Advertise, Vendor};

    fn gpu(minor: u32, count: u32) -> SharedGpu {
        let (id, node) = (format!("0000-0{minor}-00-0"), format!("/dev/nvidia{minor}"));
        SharedGpu::new(Gpu::example(Vendor::Nvidia, &id, &node), count, Advertise::Stock)
    }

    fn numbers(occupants: &Occupants, gpus: &[&SharedGpu], names: &mut LinkNames) -> Vec<u32> {
        Dev { occupants, reserved: &[0, 1].into() }.wanted(gpus, names).into_keys().collect()
    }

    #[test]
    fn names_pass_over_the_control_minors() {
        let numbers = numbers(&Occupants::new(), &[&gpu(0, 250)], &mut LinkNames::new());
        assert_eq!(numbers, (2..=247).chain(256..=258).collect::<Vec<_>>());
    }

    #[test]
    fn a_name_that_one_gpu_gave_up_does_not_go_to_another() {
        let (none, mut names) = (Occupants::new(), LinkNames::new());
        assert_eq!(numbers(&none, &[&gpu(0, 3), &gpu(1, 2)], &mut names), [2, 3, 4]);
        assert_eq!(numbers(&none, &[&gpu(0, 1), &gpu(1, 3)], &mut names), [4, 5]);
        assert_eq!(numbers(&none, &[&gpu(0, 3), &gpu(1, 3)], &mut names), [2, 3, 4, 5]);
    }

    #[test]
    fn a_link_that_someone_overwrote_is_not_made_again_elsewhere() {
        let ours = Occupant::Ours("gpushare/shares/0000-00-00-0-s2/nvidia0".into());
        let occupants =
            [(2, Occupant::ForeignLink { target: path(0), end: Some(path(0)) }), (3, ours)].into();
        assert_eq!(numbers(&occupants, &[&gpu(0, 3)], &mut LinkNames::new()), [3]);
    }
}
