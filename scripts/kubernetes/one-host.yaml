# Servers that each have a v6e-4 node to themselves, on GKE. See docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxserve
spec:
  selector:
    matchLabels:
      app: jaxserve
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1} # which takes a spare node
  template:
    metadata:
      labels:
        app: jaxserve
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 2x2
      terminationGracePeriodSeconds: 135 # above --drain-seconds
      enableServiceLinks: false # their JAXSERVE_ variables could be read as options
      containers:
        - name: jaxserve
          image: REGISTRY/jaxserve:TAG # built with ACCELERATOR=tpu
          args:
            - meta-llama/Llama-3.1-8B-Instruct
            - --host=0.0.0.0
            - --drain-seconds=120
            - --drain-delay-seconds=10 # until every node has stopped sending this pod new connections
            - --log-format=json
          env:
            - name: JAX_PLATFORMS # so that a TPU that fails is an error, and does not turn into the CPU
              value: tpu,cpu
            - name: JAXSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxserve, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxserve, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          resources:
            requests: {ephemeral-storage: 30Gi} # for the weights
            limits: {google.com/tpu: 4} # every chip of the node
          volumeMounts:
            - {name: cache, mountPath: /cache}
          # /live answers before the weights are loaded, so a long start is never killed.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve
spec:
  selector:
    app: jaxserve
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: jaxserve
spec:
  selector:
    matchLabels:
      app: jaxserve
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: jaxserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: jaxserve}
  minReplicas: 1
  maxReplicas: 4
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
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: jaxserve
