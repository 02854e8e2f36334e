# The tarball, and the binary from `cargo install --git` if it was built.
# shellcheck shell=bash source-path=SCRIPTDIR
source ./common.sh
plug_gpu
make_nodes

tar -xzf ./*.tar.gz -C /usr/local --strip-components=1
systemctl daemon-reload
systemctl enable --now gpushare-agent
is 3 links
systemctl disable --now gpushare-agent
gpushare-agent clean
is 0 links

if [[ -d cargo ]]; then
  cargo/bin/gpushare-agent --once --shares 16
  is 15 links
else
  echo 'SKIPPED cargo install --git: QUICK is set'
fi

echo '# the manual states the oldest glibc'
glibc=$(dpkg-deb -f ./*.deb Depends | sed 's/.*libc6 (>= \([0-9.]*\)).*/\1/')
grep "glibc $glibc or later" /usr/local/share/doc/gpushare-agent/docs/install.md
