# Five pods on amd.com/gpu: with one GPU and 4 shares, four run and one waits. They are not root,
# have no host group, and pass the `restricted` Pod Security profile.
apiVersion: apps/v1
kind: Deployment
metadata: {name: amd-pods}
spec:
  replicas: 5
  selector: {matchLabels: {app: amd-pods}}
  template:
    metadata: {labels: {app: amd-pods}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, "env | grep GPUSHARE; exec sleep infinity"]
          resources: {limits: {amd.com/gpu: 1}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
