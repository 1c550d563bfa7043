# Servers that each have a v6e-16 slice of four hosts, on GKE. See docs/deploy.md.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: jaxserve-slice
  annotations:
    # A slice is a node pool, so this keeps a group on one slice.
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  startupPolicy: LeaderCreated # the leader is not ready until the others have joined it
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 0, maxSurge: 1} # which takes a spare slice
  leaderWorkerTemplate:
    size: 4 # the topology's chips, over the 4 of a host
    restartPolicy: RecreateGroupOnPodRestart
    # LeaderWorkerSet gives each pod TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, by which the hosts find one another.
    leaderTemplate:
      spec:
        nodeSelector: &nodes
          cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
          cloud.google.com/gke-tpu-topology: 4x4
        terminationGracePeriodSeconds: &grace 135 # above --drain-seconds
        enableServiceLinks: false # their JAXSERVE_ variables could be read as options
        containers:
          - name: jaxserve
            image: &image REGISTRY/jaxserve:TAG # built with ACCELERATOR=tpu
            args: &args
              - meta-llama/Llama-3.3-70B-Instruct
              - --host=0.0.0.0
              - --drain-seconds=120
              - --drain-delay-seconds=10 # until every node has stopped sending this pod new connections
              - --log-format=json
            env: &env
              - name: JAX_PLATFORMS # so that a TPU that fails is an error, and does not turn into the CPU
                value: tpu,cpu
              - name: JAXSERVE_API_KEY
                valueFrom:
                  secretKeyRef: {name: jaxserve, key: api-key}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: jaxserve, key: hf-token, optional: true}
            ports: &ports
              - {name: grpc, containerPort: 50051}
              - {name: http, containerPort: 8000}
            resources: &resources
              requests: {ephemeral-storage: 160Gi} # for the weights
              limits: {google.com/tpu: 4} # every chip of the node
            volumeMounts: &mounts
              - {name: cache, mountPath: /cache}
            # /live answers before the weights are loaded, so a long start is never killed.
            startupProbe: &startup
              httpGet: {path: /live, port: http}
              periodSeconds: 5
              failureThreshold: 60
            livenessProbe: &live
              httpGet: {path: /live, port: http}
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 2
              timeoutSeconds: 2
        volumes: &volumes
          - {name: cache, emptyDir: {}}
    workerTemplate:
      spec:
        nodeSelector: *nodes
        terminationGracePeriodSeconds: *grace
        enableServiceLinks: false
        containers:
          - name: jaxserve
            image: *image
            args: *args
            env: *env
            ports: *ports
            resources: *resources
            volumeMounts: *mounts
            startupProbe: *startup
            livenessProbe: *live
            # A follower never passes /health, and a rollout waits until every pod of a group is ready.
            readinessProbe: *live
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve-slice-api # the group's own name is taken by its headless Service
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: jaxserve-slice
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: jaxserve-slice
spec:
  selector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: jaxserve-slice
      leaderworkerset.sigs.k8s.io/worker-index: "0"
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: jaxserve-slice
spec:
  scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: jaxserve-slice}
  minReplicas: 1
  maxReplicas: 2
  metrics:
    - type: Pods
      pods:
        metric:
          name: prometheus.googleapis.com|jaxserve_requests_waiting|gauge
        target: {type: AverageValue, averageValue: "10"}
  behavior:
    # A start takes minutes, during which the queue stays long and would ask for ever more.
    scaleUp:
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
    # A queue is empty whenever there are enough servers, so an empty one does not mean that there are too many.
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies:
        - {type: Pods, value: 1, periodSeconds: 900}
