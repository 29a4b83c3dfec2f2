# Replicas across nodes, each on two GPUs. docs/deployment.md says what to prepare.
apiVersion: v1
kind: Service
metadata:
  name: checkengine
spec:
  selector: {app: checkengine}
  ports:
    - {name: http, port: 8000}
---
# Names each pod, ready or not, so that Prometheus scrapes them one by one.
apiVersion: v1
kind: Service
metadata:
  name: checkengine-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: checkengine}
  ports:
    - {name: http, port: 8000}
---
# A StatefulSet, so that a pod comes back to the events that it had not yet forwarded.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: checkengine
spec:
  serviceName: checkengine-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: checkengine}
  template:
    metadata:
      labels: {app: checkengine}
    spec:
      enableServiceLinks: false # they would set CHECKENGINE_PORT to a URL
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: checkengine
          image: registry.example.com/checkengine-gpu:0.1.0
          args:
            - checkengine
            - vllm
            - serve
            - Qwen/Qwen2.5-7B-Instruct
            - --tensor-parallel-size=2
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --bundle=/bundle
          envFrom:
            - secretRef: {name: checkengine}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 2}
          startupProbe: # the port opens only once the model has downloaded and loaded
            httpGet: {path: /healthz, port: http}
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # lets the load balancer notice before the drain begins
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: data, mountPath: /models, subPath: models}
            - {name: bundle, mountPath: /bundle, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: bundle, persistentVolumeClaim: {claimName: checkengine-bundle, readOnly: true}}
        - {name: shm, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
