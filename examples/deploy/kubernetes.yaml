# Kubernetes 1.29 or later. Build the Dockerfile beside this file, and name your image below.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
spec:
  serviceName: vllm
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      terminationGracePeriodSeconds: 100
      initContainers:
        # A sidecar: it starts first, stops last, and keeps its RAM copies when vLLM restarts.
        - name: keeper
          image: pendra-vllm:0.3.0
          restartPolicy: Always
          command: [pendra-vllm, keeper]
          env:
            - {name: PENDRA_KV_RAM, value: 85%}
            - {name: PENDRA_KV_DISK_CAP, value: 450GB}
          resources:
            requests: {cpu: "1", memory: 64Gi}
            limits: {memory: 64Gi}
          volumeMounts:
            - {name: pendra, mountPath: /var/lib/pendra}
      containers:
        - name: vllm
          image: pendra-vllm:0.3.0
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            - {name: PENDRA_KV_KEEPER, value: external}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: pendra, mountPath: /var/lib/pendra}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    # Give it a storage class on local NVMe.
    - metadata:
        name: pendra
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
---
# Headless, so that a router can address vllm-0.vllm and vllm-1.vllm.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
