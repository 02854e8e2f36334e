# The deb's whole life, with the agent that stays.
# shellcheck shell=bash source-path=SCRIPTDIR
source ./common.sh
unit=gpushare-agent
plug_gpu

echo '# installing starts nothing'
dpkg -i ./*.deb
is inactive systemctl is-active $unit
is disabled systemctl is-enabled $unit
complaints=$(systemd-analyze verify $unit.service $unit-once.service 2>&1)
is '' echo "$complaints"
echo "measured: $(systemd-analyze security $unit | grep -o 'Overall exposure.*[0-9]\.[0-9]')"
man -P cat $unit | grep -e --adopt-links
man -P cat $unit-clean | grep -e --force
# shellcheck disable=SC1090
source /usr/share/bash-completion/completions/$unit
COMP_WORDS=("$unit" c) COMP_CWORD=1
"$(complete -p $unit | sed 's/.*-F \([^ ]*\).*/\1/')" $unit c $unit
is 'check clean' echo "${COMPREPLY[@]}"

echo '# it is ready without a driver, and shares the GPU when that comes'
systemctl enable --now $unit
is 'No GPU to share; 1 GPU not ready' property $unit StatusText
install -D nvml.so /usr/lib/libnvidia-ml.so.1
make_nodes
is 3 links
is 15360 sed -n 's/.*memory-mib=//p' /etc/kubernetes/node-feature-discovery/features.d/gpushare

echo '# the journal has fields'
fields() { journalctl -o json -u $unit "$@" | jq -r .PRIORITY | sort -u; }
is 4 fields GPUSHARE_CODE=gpu-not-ready
is 6 fields GPUSHARE_GPU=0000-00-04-0

echo '# reload'
pid=$(property $unit MainPID)
# No event tells of a write through a hard link elsewhere, so only the reload can find it.
ln /etc/gpushare/config.toml /rig/config.toml
echo 'shares = 8' >/rig/config.toml
sleep 1
is 3 links
systemctl reload $unit
timeout 10 bash -c 'source ./common.sh; is 7 links'
is "$pid" property $unit MainPID

echo '# a killed agent comes back, and so does one that hangs'
stamps=$(link_stamps)
kill -KILL "$pid"
is 1 property $unit NRestarts
is active systemctl is-active $unit
mkdir /run/systemd/system/$unit.service.d
printf '[Service]\nWatchdogSec=3\n' >/run/systemd/system/$unit.service.d/quick.conf
systemctl daemon-reload
systemctl restart $unit
sleep 5
is 0 property $unit NRestarts
kill -STOP "$(property $unit MainPID)"
is 1 property $unit NRestarts
is active systemctl is-active $unit
rm -r /run/systemd/system/$unit.service.d

echo '# an upgrade keeps the configuration and the shares'
pid=$(property $unit MainPID)
dpkg-deb -R ./*.deb next
sed -i 's/^Version: .*/&+next/' next/DEBIAN/control
dpkg-deb -Znone -b next next.pkg
dpkg -i next.pkg
is active systemctl is-active $unit
[[ $(property $unit MainPID) != "$pid" ]]
is 'shares = 8' cat /etc/gpushare/config.toml
is "$stamps" link_stamps

echo '# a removal that cannot clean is refused, and changes nothing'
cp /var/lib/gpushare/state.json .
echo garbled >/var/lib/gpushare/state.json
if dpkg -r $unit; then false; fi
is active systemctl is-active $unit
is "$stamps" link_stamps
cp state.json /var/lib/gpushare/

echo '# removal leaves nothing'
dpkg --purge $unit
is 0 links
is '' traces
[[ ! -e /etc/kubernetes ]]
