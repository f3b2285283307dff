# Four pods share the check of one table. Set the image, the table, the brokers and the catalog first. The number after
# the slash must equal `completions`. Each pod needs room for a quarter of the table in /tmp.
apiVersion: batch/v1
kind: Job
metadata:
  name: frazil-verify
  labels: { app.kubernetes.io/name: frazil-verify }
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 0
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: { app.kubernetes.io/name: frazil-verify }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: frazil
          image: registry.example.com/frazil:0.1.0
          args:
            - verify
            - shop_public.orders
            - --shard=$(SHARD)/4
            - --against-kafka
            - --brokers=kafka:9092
            - --set=catalog.type=rest
            - --set=catalog.uri=http://catalog:8181
            - --set=memory.limit=1536MiB
          env:
            - name: SHARD
              valueFrom:
                fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" }
          envFrom:
            - secretRef: { name: frazil }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /tmp }
      volumes:
        - name: state
          emptyDir: {}
