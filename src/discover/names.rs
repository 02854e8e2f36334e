//! Model names from the host's `amdgpu.ids` and `pci.ids`, where the driver gives none.

use std::io::{BufRead, BufReader};

use super::pci::Device;
use crate::host::Host;
use crate::model::Vendor;

const AMDGPU_IDS: [&str; 2] =
    ["/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids"];
const PCI_IDS: [&str; 3] =
    ["/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids"];

/// `amdgpu.ids` goes first: it tells apart the products that share one chip.
pub fn look_up(host: &Host, device: &Device) -> Option<String> {
    let lines = |path| {
        let file = BufReader::new(host.open(path).ok()??);
        let lines = file.split(b'\n').map_while(Result::ok);
        Some(lines.map(|line| String::from_utf8_lossy(&line).into_owned()))
    };
    let product = || {
        let revision = device.revision(host).filter(|_| device.vendor() == Some(Vendor::Amd))?;
        let mut files = AMDGPU_IDS.into_iter().filter_map(lines);
        files.find_map(|file| in_amdgpu_ids(file, device.device_id, revision))
    };
    product().or_else(|| {
        let mut files = PCI_IDS.into_iter().filter_map(lines);
        files.find_map(|file| in_pci_ids(file, device.vendor_id, device.device_id))
    })
}

/// Lines read `73DF,<tab>C1,<tab>AMD Radeon RX 6700 XT`.
fn in_amdgpu_ids(
    mut lines: impl Iterator<Item = String>,
    id: u16,
    revision: u32,
) -> Option<String> {
    lines.find_map(|line| {
        let mut fields = line.splitn(3, ',').map(str::trim);
        let mut number = || u32::from_str_radix(fields.next()?, 16).ok();
        let matches = (number()?, number()?) == (id.into(), revision);
        fields.next().filter(|name| matches && !name.is_empty()).map(Into::into)
    })
}

/// A vendor's line is followed by its devices, each indented by one tab.
fn in_pci_ids(lines: impl Iterator<Item = String>, vendor: u16, id: u16) -> Option<String> {
    let (vendor, device) = (format!("{vendor:04x} "), format!("\t{id:04x} "));
    lines
        .skip_while(|line| !line.starts_with(&vendor))
        .skip(1)
        .take_while(|line| line.starts_with(['\t', '#']) || line.trim().is_empty())
        .find_map(|line| Some(line.strip_prefix(&device)?.trim().to_owned()))
        .filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &str) -> impl Iterator<Item = String> {
        text.lines().map(Into::into)
    }

    #[test]
    fn a_device_id_counts_only_under_its_vendor() {
        let ids = "1425  Chelsio\n\t56a0  T540\n8086  Intel\n\t1234  NIC\n\t\t56a0 0001  Sub\n\
                   # note\n\t56a0  DG2 [Arc A770]\n8088  Other\n\t7777  Far\n";
        assert_eq!(in_pci_ids(lines(ids), 0x8086, 0x56a0).unwrap(), "DG2 [Arc A770]");
        assert_eq!(in_pci_ids(lines(ids), 0x8086, 0x7777), None);
    }

    #[test]
    fn the_revision_picks_the_product() {
        let ids = "# ids\n1.0.0\n73DF,\tC0,\tRX 6750 XT\n73DF,\tC1,\tRX 6700 XT, OC\n";
        assert_eq!(in_amdgpu_ids(lines(ids), 0x73df, 0xc1).unwrap(), "RX 6700 XT, OC");
        assert_eq!(in_amdgpu_ids(lines(ids), 0x73df, 0xc2), None);
    }

    #[test]
    fn fuzz() {
        crate::fuzz::run(&["1002  AMD\n\t73df  Navi 22\n", "73DF,\tC1,\tRX 6700 XT\n"], |text| {
            let name = in_pci_ids(lines(text), 0x1002, 0x73df).or(in_amdgpu_ids(
                lines(text),
                0x73df,
                0xc1,
            ));
            assert!(name.is_none_or(|name| !name.is_empty() && text.contains(&name)));
        });
    }
}
