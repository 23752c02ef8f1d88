apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memprofd
  labels:
    app.kubernetes.io/name: memprofd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: memprofd
  # Two daemons cannot share a node's store, so the old pod ends before the new one starts.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
      maxSurge: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: memprofd
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      # Pods on tainted nodes leak too.
      tolerations:
        - operator: Exists
      # Needed to see the processes of other pods.
      hostPID: true
      # memprofd never calls the API server.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # It removes its probes and writes the last profiles. A SIGKILL could interrupt either.
      terminationGracePeriodSeconds: 90
      containers:
        - name: memprofd
          image: localhost/memprofd:0.1.0
          args: [daemon, --config, /etc/memprofd/memprofd.toml]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # The pod's own host name is that of the pod.
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: host.name=$(NODE_NAME),k8s.node.name=$(NODE_NAME)
          securityContext:
            # Kubernetes gives capabilities only to root.
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add:
                # Needed to load BPF, set uprobes and open perf events. See ../without-sys-admin.
                - SYS_ADMIN
                # Needed to read the maps and the files of another pod's process.
                - SYS_PTRACE
                # Needed to read the memory of another user's process, and for `attach --insert` to write.
                - DAC_OVERRIDE
                # Needed for the threads that read events and remove probes to run first.
                - SYS_NICE
                # Needed for perf buffers, of 132 KiB per CPU, once other agents have used root's share.
                - IPC_LOCK
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            # The runtime's profile forbids reading a process that does not have that same profile.
            appArmorProfile:
              type: Unconfined
          # There is no CPU limit, since a throttled daemon loses events and removes probes late.
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 2Gi
          ports:
            - name: metrics
              containerPort: 9477
          startupProbe:
            httpGet: &health
              path: /healthz
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 24
          # A hung daemon has lost its probes, so it is restarted.
          livenessProbe:
            httpGet: *health
            periodSeconds: 20
            timeoutSeconds: 10
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/memprofd
              readOnly: true
            - name: container-names
              mountPath: /var/log/containers
              readOnly: true
            - name: state
              mountPath: /var/lib/memprofd
            - name: runtime
              mountPath: /run/memprofd
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: memprofd
        # Only the links' names are read. The logs that they point to are not mounted.
        - name: container-names
          hostPath:
            path: /var/log/containers
            type: Directory
        # The profiles outlive the pod.
        - name: state
          hostPath:
            path: /var/lib/memprofd
            type: DirectoryOrCreate
        # The control socket, and last profiles that wait while the node's disk is full.
        - name: runtime
          emptyDir:
            medium: Memory
            sizeLimit: 128Mi
        # What `attach` writes, and debuginfod's cache.
        - name: tmp
          emptyDir: {}
