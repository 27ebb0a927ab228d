# Not run: it has been checked only by passing its command to the agent.
# A Job, so that workers whose scheduler has shut down (exit 0) are not started again.
apiVersion: batch/v1
kind: Job
metadata: { name: dask-workers }
spec:
  parallelism: 4
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: dask-agent
          args: [dask, worker, "tcp://dask-scheduler:8786", --grace, 55s]
          resources: { limits: { cpu: "2", memory: 4Gi } }
          securityContext: { readOnlyRootFilesystem: true, runAsNonRoot: true }
          volumeMounts: [{ name: scratch, mountPath: /tmp }]
          readinessProbe: { exec: { command: [dask-agent, health] }, timeoutSeconds: 5 }
          livenessProbe:
            exec: { command: [dask-agent, health, --live] }
            initialDelaySeconds: 10
            timeoutSeconds: 5
      volumes: [{ name: scratch, emptyDir: {} }]
