# The rpm's scripts. Debian's rpm knows of no installed package, and so cannot check dependencies.
# shellcheck shell=bash source-path=SCRIPTDIR
source ./common.sh
unit=gpushare-agent
plug_gpu
make_nodes

rpm -i --nodeps ./*.rpm
is inactive systemctl is-active $unit
echo 'shares = 8' >/etc/gpushare/config.d/test.toml
systemctl enable --now $unit
is 7 links

stamps=$(link_stamps) pid=$(property $unit MainPID)
rpm --reinstall --nodeps ./*.rpm
[[ $(property $unit MainPID) != "$pid" ]]
is active systemctl is-active $unit
is "$stamps" link_stamps

rm /etc/gpushare/config.d/test.toml
rpm -e $unit
is '' traces
