# Four pods of eight GPUs. UNTESTED on a cluster: see docs/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # headless: the first pod is train-0.train, on every port
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20 # it counts pods, and one fault ends all four
  podFailurePolicy:
    rules:
      - action: FailJob # could not launch; `stepwatch stop`
        onExitCodes: {containerName: train, operator: In, values: [2, 77]}
      - action: Ignore # preempted: replace the pod, and do not count it
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 180 # over --grace, with time left to store the record
      containers:
        - name: train
          image: train:1 # built from the Dockerfile beside this file
          command: [stepwatch, run] # with no shell before it, it gets the SIGTERM
          args:
            - --dir=s3://my-bucket/$(JOB_NAME)/record
            - --hang-timeout=5m
            - --startup-timeout=20m
            - --grace=150s
            - --nnodes=4
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - train.py
            - --checkpoints=s3://my-bucket/$(JOB_NAME)/checkpoints
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          envFrom:
            - secretRef: {name: train-storage} # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm} # for NCCL and loader workers
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
