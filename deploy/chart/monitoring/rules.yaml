# Prometheus's alert rules for Railyard. tests/operator/alerts.yaml tests them.
groups:
  - name: railyard-fabric
    rules:
      - alert: RailyardPortDown
        expr: max by (node, rail, switch, port) (railyard_port_state{state=~"no-carrier|unreachable"})
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.node }} {{ $labels.rail }} ({{ $labels.switch }} port {{ $labels.port }}) has no carrier, or reaches none of its peers.
          runbook_url: docs/fabric.md#a-port-is-down
      - alert: RailyardPortMiscabled
        expr: max by (node, rail, switch, port) (railyard_port_state{state=~"miscabled"})
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.node }} {{ $labels.rail }} ({{ $labels.switch }} port {{ $labels.port }}) is on another leaf than its neighbours' ports.
          runbook_url: docs/fabric.md#a-cable-is-in-the-wrong-leaf
      - alert: RailyardPortSmallMtu
        expr: max by (node, rail, switch, port) (railyard_port_state{state=~"small-mtu"})
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.node }} {{ $labels.rail }} ({{ $labels.switch }} port {{ $labels.port }}) does not carry full-size packets.
          runbook_url: docs/fabric.md#a-port-has-a-small-mtu
      - alert: RailyardPortLossy
        expr: max by (node, rail, switch, port) (railyard_port_state{state=~"lossy"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.node }} {{ $labels.rail }} ({{ $labels.switch }} port {{ $labels.port }}) loses packets to all of its peers.
          runbook_url: docs/fabric.md#a-port-loses-packets
      - alert: RailyardLeafDown
        expr: >-
          count by (switch, state) (max by (node, rail, switch, state) (railyard_port_state{state=~"leaf-down|uplink"}))
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            The leaf {{ $labels.switch }} is in the state {{ $labels.state }}, with {{ $value }} ports.
          runbook_url: docs/fabric.md#a-leaf-is-down
      - alert: RailyardProbesInconclusive
        expr: count by (state) (max by (node, rail, state) (railyard_port_state{state=~"path|silent|unconfirmed"}))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} ports are in the state {{ $labels.state }}.
          runbook_url: docs/fabric.md#the-probes-are-inconclusive
      - alert: RailyardRdmaPacketsLost
        expr: >-
          sum by (namespace, pod, interface, node) (rate(railyard_pod_rdma_total{counter=~"packet_seq_err|out_of_sequence|out_of_seq_request"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            RDMA packets of {{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.interface }} are lost or reordered.
          runbook_url: docs/fabric.md#a-port-loses-packets
  - name: railyard
    rules:
      - alert: RailyardRangeNearlyFull
        expr: >-
          max by (space, tor, range) (railyard_range_addresses{state="free"})
          < 0.05 * sum by (space, tor, range) (max by (space, tor, range, state) (railyard_range_addresses{state=~"used|free"}))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The range {{ $labels.range }} has {{ $value }} free addresses.
          runbook_url: docs/operate.md#a-range-is-full
      - alert: RailyardAddressConflict
        expr: railyard_sweep_findings{action="conflict"} > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            Two hosts use one address, and one of them is on {{ $labels.node }}.
          runbook_url: docs/operate.md#etcd-is-restored
      - alert: RailyardSweepFailing
        expr: railyard_sweep_findings{action="failed"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            A sweep on {{ $labels.node }} cannot free an address or give a VF back.
          runbook_url: docs/operate.md#a-task-fails
      - alert: RailyardTaskFailing
        expr: rate(railyard_duty_passes_total{outcome="failed"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The task {{ $labels.duty }} fails on {{ $labels.node }}.
          runbook_url: docs/operate.md#a-task-fails
      - alert: RailyardTokenExpiring
        expr: (railyard_credential_expiry_timestamp_seconds > 0) - time() < 12 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The plugins' token on {{ $labels.node }} expires within 12 hours.
          runbook_url: docs/operate.md#a-task-fails
      - alert: RailyardDevicesUnhealthy
        expr: railyard_resource_devices{health="unhealthy"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.node }} has {{ $value }} unhealthy devices of {{ $labels.resource }}.
          runbook_url: docs/operate.md#devices-are-unhealthy
      - alert: RailyardAddsFailing
        expr: sum by (node) (rate(railyard_calls_total{verb="ADD", code!="0"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pods on {{ $labels.node }} fail to get their networks.
          runbook_url: docs/troubleshoot.md#where-to-look
      - alert: RailyardAgentDown
        expr: up{job="railyard"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The agent on {{ $labels.node }} cannot be scraped.
          runbook_url: docs/operate.md#an-agent-or-the-controller-is-down
      - alert: RailyardControllerDown
        expr: absent(up{job="railyard-controller"} == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            Railyard's controller cannot be scraped.
          runbook_url: docs/operate.md#an-agent-or-the-controller-is-down
