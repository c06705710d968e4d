# The secret bgops holds DATABASE_URL. Runs that overlap are harmless.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: bgops
spec:
  schedule: "* * * * *"
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: runner
              image: registry.example.com/bgops  # built from the Dockerfile
              args: [schedule, --for, 55s, --log-format, json]
              envFrom:
                - secretRef: {name: bgops}
