# For `promtool test rules`: after 20 minutes of each input, exactly these alerts fire.
rule_files: [rules.json]
tests:
  - name: a healthy cluster, with an agent that was away for a while
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-1",rail="rail1",switch="leaf-b",port="9",state="ok",status="ok"}', values: 1x30}
      - {series: 'railyard_port_state{node="gpu-2",rail="rail1",switch="leaf-b",port="9",state="unprobed",status="note"}', values: 1x30}
      - {series: 'up{job="railyard",node="gpu-1"}', values: 1x30}
      - &controller {series: 'up{job="railyard-controller"}', values: 1x30}
      - {series: 'railyard_range_addresses{range="10.0.0.0/24",tor="a",state="free"}', values: 20x30}
      - {series: 'railyard_range_addresses{range="10.0.0.0/24",tor="a",state="used"}', values: 200x30}
      - {series: 'railyard_sweep_findings{action="waiting"}', values: 3x30}
      - {series: 'railyard_duty_passes_total{outcome="ok"}', values: 0+3x30}
      - {series: 'railyard_duty_passes_total{outcome="failed"}', values: 0 1x29}
      - {series: 'railyard_credential_expiry_timestamp_seconds{node="gpu-1"}', values: 120000x30}
      - {series: 'railyard_credential_expiry_timestamp_seconds{node="gpu-2"}', values: 0x30}
      - {series: 'railyard_resource_devices{health="unhealthy"}', values: 0x30}
      - {series: 'railyard_calls_total{verb="ADD",code="0"}', values: 0+9x30}
      - {series: 'railyard_pod_rdma_total{counter="packet_seq_err"}', values: 7x30}
      - {series: 'railyard_port_state{node="gpu-3",rail="rail1",switch="leaf-b",port="9",state="silent",status="warning"}', values: 1x5 stale}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
  - name: RailyardPortDown
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-17",rail="rail1",switch="leaf-b",port="9",state="no-carrier",status="fault"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardPortDown",node="gpu-17",rail="rail1",switch="leaf-b",port="9"}', value: 1}]
  - name: RailyardPortDown
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-17",rail="rail1",switch="leaf-b",port="9",state="unreachable",status="fault"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardPortDown",node="gpu-17",rail="rail1",switch="leaf-b",port="9"}', value: 1}]
  - name: RailyardPortMiscabled
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-17",rail="rail1",switch="leaf-b",port="9",state="miscabled",status="fault"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardPortMiscabled",node="gpu-17",rail="rail1",switch="leaf-b",port="9"}', value: 1}]
  - name: RailyardPortSmallMtu
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-17",rail="rail1",switch="leaf-b",port="9",state="small-mtu",status="fault"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardPortSmallMtu",node="gpu-17",rail="rail1",switch="leaf-b",port="9"}', value: 1}]
  - name: RailyardPortLossy
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-17",rail="rail1",switch="leaf-b",port="9",state="lossy",status="fault"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardPortLossy",node="gpu-17",rail="rail1",switch="leaf-b",port="9"}', value: 1}]
  - name: RailyardLeafDown
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-17",rail="rail1",switch="leaf-b",port="9",state="leaf-down",status="fault"}', values: 1x30}
      - {series: 'railyard_port_state{node="gpu-18",rail="rail1",switch="leaf-b",port="9",state="leaf-down",status="fault"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardLeafDown",switch="leaf-b",state="leaf-down"}', value: 1}]
  - name: RailyardProbesInconclusive
    interval: 1m
    input_series:
      - {series: 'railyard_port_state{node="gpu-17",rail="rail1",switch="leaf-b",port="9",state="unconfirmed",status="warning"}', values: 1x30}
      - {series: 'railyard_port_state{node="gpu-18",rail="rail1",switch="leaf-b",port="9",state="unconfirmed",status="warning"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardProbesInconclusive",state="unconfirmed"}', value: 1}]
  - name: RailyardRdmaPacketsLost
    interval: 1m
    input_series:
      - {series: 'railyard_pod_rdma_total{namespace="a",pod="b",interface="net1",node="gpu-17",counter="packet_seq_err"}', values: 0+9x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardRdmaPacketsLost",namespace="a",pod="b",interface="net1",node="gpu-17"}', value: 1}]
  - name: RailyardRangeNearlyFull
    interval: 1m
    input_series:
      - {series: 'railyard_range_addresses{range="10.0.0.0/24",tor="a",state="free"}', values: 10x30}
      - {series: 'railyard_range_addresses{range="10.0.0.0/24",tor="a",state="used"}', values: 210x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardRangeNearlyFull",range="10.0.0.0/24",tor="a"}', value: 1}]
  - name: RailyardAddressConflict
    interval: 1m
    input_series:
      - {series: 'railyard_sweep_findings{action="conflict"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardAddressConflict",action="conflict"}', value: 1}]
  - name: RailyardSweepFailing
    interval: 1m
    input_series:
      - {series: 'railyard_sweep_findings{action="failed"}', values: 1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardSweepFailing",action="failed"}', value: 1}]
  - name: RailyardTaskFailing
    interval: 1m
    input_series:
      - {series: 'railyard_duty_passes_total{duty="lldp",outcome="failed"}', values: 0+3x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardTaskFailing",duty="lldp",outcome="failed"}', value: 1}]
  - name: RailyardTokenExpiring
    interval: 1m
    input_series:
      - {series: 'railyard_credential_expiry_timestamp_seconds{node="gpu-17"}', values: 40000x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardTokenExpiring",node="gpu-17"}', value: 1}]
  - name: RailyardDevicesUnhealthy
    interval: 1m
    input_series:
      - {series: 'railyard_resource_devices{health="unhealthy"}', values: 4x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardDevicesUnhealthy",health="unhealthy"}', value: 1}]
  - name: RailyardAddsFailing
    interval: 1m
    input_series:
      - {series: 'railyard_calls_total{node="gpu-17",verb="ADD",code="11"}', values: 0+1x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardAddsFailing",node="gpu-17"}', value: 1}]
  - name: RailyardAgentDown
    interval: 1m
    input_series:
      - {series: 'up{job="railyard",node="gpu-17"}', values: 0x30}
      - *controller
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardAgentDown",job="railyard",node="gpu-17"}', value: 1}]
  - name: RailyardControllerDown
    interval: 1m
    input_series:
      - {series: 'up{job="railyard-controller"}', values: 0x30}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RailyardControllerDown"}', value: 1}]
