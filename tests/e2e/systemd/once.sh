# The one-shot unit, on a boot whose driver is late.
# shellcheck shell=bash source-path=SCRIPTDIR
source ./common.sh
unit=gpushare-agent-once

if [[ $(phase) == first ]]; then
  dpkg -i ./*.deb
  cat >/etc/systemd/system/gpu.service <<END
[Unit]
Before=$unit.service
[Service]
Type=oneshot
ExecStart=bash -c 'source /rig/common.sh; plug_gpu'
[Install]
WantedBy=multi-user.target
END
  printf '[Service]\nExecStart=sleep infinity\n[Install]\nWantedBy=multi-user.target\n' \
    >/etc/systemd/system/kubelet.service
  systemctl enable gpu kubelet $unit
  reboot_into booted
fi

echo '# the boot and the kubelet are done while it still waits'
is running systemctl is-system-running
is active systemctl is-active kubelet
is running property $unit SubState
grep 'replicas: 4' /var/lib/gpushare/plugins/nvidia/config.yaml
is 0 links

make_nodes
is exited property $unit SubState
is success property $unit Result
is 3 links

echo '# the agent that stays takes its place'
systemctl start gpushare-agent
is inactive systemctl is-active $unit
