# One beamsight on each node, for every Erlang VM and Ruby there. Build the image from the Dockerfile here.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: beamsight
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: beamsight
  template:
    metadata:
      labels:
        app.kubernetes.io/name: beamsight
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7071"
        profiles.grafana.com/cpu.scrape: "true"
        profiles.grafana.com/cpu.port: "7071"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: beamsight
          image: beamsight:0.1.0
          # IPv6 and IPv4 both. Any pod can connect there, unless a NetworkPolicy says otherwise.
          # A scraper sets `container` and `node` to this pod's: query profiles by `vm_container` and `vm_node`.
          args: [serve, --all, "--listen=[::]:7071", --host=$(NODE_NAME)]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: 7071
          readinessProbe:
            httpGet:
              path: /metrics
              port: http
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 512Mi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # SYS_NICE is only for punctual wall-clock profiles on a busy node.
              # Add SYS_ADMIN where kernel.perf_event_paranoid is above 2, as on Debian and Ubuntu nodes, or where the
              # runtime's seccomp profile wants it for eBPF. Before Linux 5.11, add SYS_ADMIN, SYS_RESOURCE and SYSLOG.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, SYS_NICE]
            seccompProfile:
              type: RuntimeDefault
            # The default profiles of AppArmor and SELinux keep a container from reading processes that have another.
            # Before Kubernetes 1.30, AppArmor's is set by an annotation.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
