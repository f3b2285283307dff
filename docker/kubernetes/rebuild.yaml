# Four pods share the rebuild, or the first load, of one table. Set the image, the table, its topic, the brokers and the
# catalog first. The number after the slash must equal `completions`. Each pod needs room for a quarter of the table in
# /tmp. The second Job commits their rows, and is suspended until you start it:
#
#   kubectl wait --for=condition=complete --timeout=24h job/frazil-rebuild
#   kubectl patch job/frazil-rebuild-finish --patch '{"spec": {"suspend": false}}'
apiVersion: batch/v1
kind: Job
metadata:
  name: frazil-rebuild
  labels: { app.kubernetes.io/name: frazil-rebuild }
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 2
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: { app.kubernetes.io/name: frazil-rebuild }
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
            - rebuild
            - shop_public.orders
            - --shard=$(SHARD)/4
            - --topics=shop.public.orders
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
---
apiVersion: batch/v1
kind: Job
metadata:
  name: frazil-rebuild-finish
  labels: { app.kubernetes.io/name: frazil-rebuild-finish }
spec:
  suspend: true
  backoffLimit: 2
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: { app.kubernetes.io/name: frazil-rebuild-finish }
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
            - rebuild
            - shop_public.orders
            - --finish
            - --set=catalog.type=rest
            - --set=catalog.uri=http://catalog:8181
            - --set=memory.limit=1536MiB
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
