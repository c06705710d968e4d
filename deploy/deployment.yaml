# The secret bgops holds DATABASE_URL. The second replica only adds availability: capacity is the database's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bgops
spec:
  replicas: 2
  selector:
    matchLabels: {app: bgops}
  template:
    metadata:
      labels: {app: bgops}
    spec:
      containers:
        - name: runner
          image: registry.example.com/bgops  # built from the Dockerfile
          args: [schedule, --loop, --log-format, json]
          envFrom:
            - secretRef: {name: bgops}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 256Mi}
