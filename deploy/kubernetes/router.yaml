apiVersion: v1
kind: Service
metadata: {name: baton}
spec:
  selector: {app: baton, role: router}
  ports: [{name: http, port: 30001}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-router}
spec:
  replicas: 2
  selector:
    matchLabels: {app: baton, role: router}
  template:
    metadata:
      labels: {app: baton, role: router}
    spec:
      # The Service above would otherwise set BATON_PORT to a URL.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: baton
          command: [baton-router]
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton}
          ports: [{name: http, containerPort: 30001}]
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            tcpSocket: {port: http}
          lifecycle:
            # New requests keep coming until the Service has dropped this pod.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/baton}
      volumes:
        - {name: state, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: baton-router}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: baton, role: router}
