#cloud-config
# GPU shares on a Debian or Ubuntu node, at this boot and at every later one.
# Put the address of a release's deb below, or of one from `make dist`.
write_files:
  - path: /etc/gpushare/config.d/50-cloud-init.toml
    content: |
      shares = 16

runcmd:
  - curl -fsSL --retry 5 -o /run/gpushare-agent.deb https://example.com/gpushare-agent.deb
  - apt-get install -y /run/gpushare-agent.deb
  # A reboot empties /dev, and runcmd runs only once. The unit makes the shares again.
  - systemctl enable --now gpushare-agent
