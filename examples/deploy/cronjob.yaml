apiVersion: batch/v1
kind: CronJob
metadata:
  name: hookcron-tick
spec:
  schedule: "* * * * *"
  # The guard keeps each hook alone. Forbid would let one long job hold up every other hook.
  concurrencyPolicy: Allow
  startingDeadlineSeconds: 60
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      # The next tick is the second try, and a failed run is retried by its hook's own policy.
      backoffLimit: 0
      # Keeps hung pods from piling up. It sends SIGTERM, so a running job still has the grace period below.
      activeDeadlineSeconds: 900
      template:
        spec:
          restartPolicy: Never
          # SIGTERM stops the claiming; running jobs get this long. Set it above your longest job.
          terminationGracePeriodSeconds: 3600
          containers:
            - name: tick
              image: registry.example.com/site:1.0
              workingDir: /srv/site
              command: ["hookcron", "tick"]
              env:
                - name: HOOKCRON_APP
                  value: jobs:cron
                # A database server: pods cannot share a SQLite file.
                - name: HOOKCRON_URL
                  valueFrom:
                    secretKeyRef:
                      name: hookcron
                      key: url
