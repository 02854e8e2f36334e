//! Upgrades from the previous release and rollbacks to it, under pods of every mode.

mod installers;
mod node;
mod previous;
mod stored;

use crate::Scenario;
use crate::chart::assert_clean;
use crate::dra::CONSUMABLE;
use crate::shell::sh;
use installers::{Chart, Deb, Installer};
use node::Node;

pub const ALL: &[Scenario] = &[
    scenario("versions: the chart upgrades 1d624c5", upgrade::<Chart>),
    scenario("versions: the chart rolls back to 1d624c5", || roll_back::<Chart>("stock")),
    scenario("versions: the chart rolls back to 1d624c5, in links", || roll_back::<Chart>("links")),
    scenario("versions: the deb upgrades 1d624c5", upgrade::<Deb>),
    scenario("versions: the deb rolls back to 1d624c5", || roll_back::<Deb>("stock")),
];

const fn scenario(name: &'static str, run: fn()) -> Scenario {
    Scenario::on_node(name, run).with_gates_if_dra(CONSUMABLE).needing(&[previous::require])
}

fn upgrade<I: Installer>() {
    let mut node = Node::<I>::on_previous_release("stock");
    node.add_pods("before");
    node.upgrade();
    node.add_pods("upgraded");
    node.restart_containers();
    node.empty_and_uninstall();
    assert_clean();
}

/// The previous release ends up with pods and claims of its own, and with those of today's.
fn roll_back<I: Installer>(nvidia_mode: &str) {
    let mut node = Node::<I>::on_previous_release(nvidia_mode);
    node.add_pods("before");
    node.upgrade();
    node.add_pods("upgraded");
    node.roll_back();
    node.add_pods("rolled-back");
    node.restart_containers();
    node.empty_and_uninstall();
    // The previous release does not know of this file, and leaves it.
    sh("rm /var/lib/gpushare/known.json");
    assert_clean();
}
