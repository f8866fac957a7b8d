# One sweep as a KubeRay RayJob (operator 1.6 or later). See docs/cluster.md. It has not been launched.
# It needs an image with Sweeper installed, and a ReadWriteMany volume claim `sweeper` with the spec and the data.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweeper
spec:
  entrypoint: sweeper run /shared/sweep.yaml --out /shared/runs/sweep
  backoffLimit: 3 # the same command finishes what is missing
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true # also lets the head read the RayCluster, where Sweeper finds the limits
    autoscalerOptions: {idleTimeoutSeconds: 600} # a pod outlasts the pause between two stages
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image CHANGE-ME/sweeper:latest
              env: &environment
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: HF_HOME, value: /shared/huggingface}
              resources:
                limits: {cpu: "4", memory: 32Gi} # Ray Train's controllers run here
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: sweeper}
    workerGroupSpecs:
      - groupName: a100
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *environment
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
