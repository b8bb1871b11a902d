# Headless, so that its name stands for the address of each ready worker.
apiVersion: v1
kind: Service
metadata: {name: baton-decode}
spec:
  clusterIP: None
  selector: {app: baton, role: decode}
  ports: [{name: grpc, port: 30003}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: baton-decode}
spec:
  serviceName: baton-decode
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: baton, role: decode}
  template:
    metadata:
      labels: {app: baton, role: decode, tier: worker}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: decode
          image: baton
          command: [baton-decode]
          env:
            - {name: BATON_PORT, value: "30003"}
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton}
          ports: [{name: grpc, containerPort: 30003}]
          startupProbe:
            exec: {command: [baton, probe]}
            timeoutSeconds: 7
            failureThreshold: 1440
          readinessProbe:
            exec: {command: [baton, probe]}
            timeoutSeconds: 7
          livenessProbe:
            exec: {command: [baton, probe]}
            timeoutSeconds: 7
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/baton}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        # NCCL goes through it where GPUs cannot reach each other, and outgrows the default 64 MB.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: baton-decode}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: baton, role: decode}
