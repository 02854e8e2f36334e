nodeLabels: true
# k3s also runs on hosts whose mounts are not shared. Turn this on for the GPU Operator's driver.
nvidiaDriverContainer: false
