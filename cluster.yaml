# A CPU head and autoscaling A100 workers on AWS, for `ray up cluster.yaml`. See docs/cluster.md.
# It is checked against Ray's schema, and has not been launched on a cloud.
# First replace each CHANGE-ME, run `make wheel`, and make a token with `ray get-auth-token --generate`.
cluster_name: sweeper
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # a stopped node's disk would keep personal data

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it holds the driver, Ray Train's controllers and MLflow, and takes no trials
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: ami-CHANGE-ME # Ubuntu 24.04 with NVIDIA's driver 580 or later, such as AWS's Deep Learning Base AMI
      IamInstanceProfile: {Name: CHANGE-ME-head} # may launch nodes, and read and write the bucket
      # It must admit SSH from you, and all traffic from itself. EFS's mount targets must admit it on port 2049.
      # A node type without one gets Ray's own group, which opens SSH to everyone and which EFS does not admit.
      SecurityGroupIds: &groups [sg-CHANGE-ME]
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}
  a100:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4de.24xlarge # 8 × A100 80 GB
      ImageId: ami-CHANGE-ME
      IamInstanceProfile: {Name: CHANGE-ME-worker} # may read and write the bucket
      SecurityGroupIds: *groups
      InstanceMarketOptions: {MarketType: spot} # a pre-empted trial goes on from its checkpoint
      BlockDeviceMappings: *disk

file_mounts:
  ~/sweeper/dist: ./dist
  ~/sweeper/constraints.txt: ./constraints.txt
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - sudo apt-get update -q && sudo apt-get install -qy python3-venv python3-dev build-essential nfs-common
  # Shared storage. Leave these three commands out to keep the data and the results on S3 alone.
  - mountpoint -q /shared || (sudo mkdir -p /shared && sudo mount -t nfs4 fs-CHANGE-ME.efs.us-east-1.amazonaws.com:/ /shared)
  - test -w /shared || sudo chown ubuntu /shared # a new EFS belongs to root
  - grep -q HF_HUB_CACHE ~/.bashrc || echo 'export HF_HUB_CACHE=/shared/huggingface' >> ~/.bashrc # one download for all nodes
  - test -x ~/venv/bin/pip || python3 -m venv ~/venv
  - ~/venv/bin/pip install -q -c ~/sweeper/constraints.txt ~/sweeper/dist/*.whl boto3
  - ~/venv/bin/pip install -q --no-deps --force-reinstall ~/sweeper/dist/*.whl
  - >-
    grep -q RAY_AUTH_MODE ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token
    RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_TELEMETRY=1
    MLFLOW_TRACKING_URI=http://127.0.0.1:5000' >> ~/.bashrc

head_start_ray_commands:
  # Only the driver writes to MLflow, and it runs here, so the server listens on loopback.
  - >-
    curl -fs http://127.0.0.1:5000/health || (MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false setsid mlflow server
    --host 127.0.0.1 --port 5000 --workers 1 --backend-store-uri sqlite:///$HOME/mlflow.db
    --artifacts-destination $HOME/mlflow-artifacts > ~/mlflow.log 2>&1 &)
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
