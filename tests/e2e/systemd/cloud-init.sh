# The cloud-init example, under the real cloud-init.
# shellcheck shell=bash source-path=SCRIPTDIR
source ./common.sh

if [[ $(phase) == first ]]; then
  cloud-init schema --config-file cloud-init.yaml
  seed=/var/lib/cloud/seed/nocloud
  mkdir -p $seed
  sed "s|https://example.com/gpushare-agent.deb|file://$(echo /rig/*.deb)|" cloud-init.yaml >$seed/user-data
  echo 'instance-id: rig' >$seed/meta-data
  echo 'network: {config: disabled}' >/etc/cloud/cloud.cfg.d/rig.cfg
  reboot_into seeded
fi

is 0 links
plug_gpu
make_nodes
is 15 links
[[ $(phase) == rebooted ]] || reboot_into rebooted
