# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: healthy nodes, armed or unarmed by choice, and a short restart raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="belay",instance="n1"}', values: 1x55 0 0 1 1 1}
      - {series: 'belay_ready{instance="n1"}', values: 1x57 0 0 0}
      - {series: 'belay_keeper_up{instance="n1"}', values: 1x59 0}
      - {series: 'belay_armed{instance="n1"}', values: 1x60}
      - {series: 'belay_guardians_answering{instance="n1"}', values: 3x60}
      - {series: 'belay_guardians_needed{instance="n1"}', values: 3x60}
      - {series: 'belay_permit_seconds{instance="n1"}', values: 20x60}
      - {series: 'belay_permit_remaining_seconds{instance="n1"}', values: 19x60}
      - {series: 'belay_events_total{instance="n1",reason="Fenced"}', values: 1x55 0x4}
      - {series: 'belay_packets_refused_total{instance="n1",reason="stray"}', values: 0+60x60}
      - {series: 'belay_groups_waiting{instance="n1"}', values: 0x50 1x9}
      - {series: 'belay_sealed{instance="n1"}', values: 0x60}
      - {series: 'belay_unarmed{instance="n3",reason="Paused"}', values: 1x60}
      - {series: 'belay_armed{instance="n2"}', values: 0x60}
      - {series: 'belay_unarmed{instance="n2",reason="ObserveMode"}', values: 1x60}
      - {series: 'belay_condition{instance="n2",type="Armed"}', values: 0x60}
      - {series: 'belay_guardians_answering{instance="n2"}', values: 0x60}
      - {series: 'belay_guardians_needed{instance="n2"}', values: 1x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 60m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="belay",instance="n2"}', values: 0x60}
      - {series: 'belay_ready{instance="n1"}', values: 0x60}
      - {series: 'belay_keeper_up{instance="n1"}', values: 0x60}
      - {series: 'belay_armed{instance="n1"}', values: 1x60}
      - {series: 'belay_guardians_answering{instance="n1"}', values: 2x60}
      - {series: 'belay_guardians_needed{instance="n1"}', values: 3x60}
      - {series: 'belay_permit_seconds{instance="n1"}', values: 20x60}
      - {series: 'belay_permit_remaining_seconds{instance="n1"}', values: 9x60}
      - {series: 'belay_events_total{instance="n1",reason="Fenced"}', values: 0x55 1x4}
      - {series: 'belay_events_total{instance="n1",reason="CannotProve"}', values: 0x55 1x4}
      - {series: 'belay_events_total{instance="n1",reason="RunningWhileFenced"}', values: 0x55 1x4}
      - {series: 'belay_events_total{instance="n1",reason="FenceRefused"}', values: 0x55 1x4}
      - {series: 'belay_events_total{instance="n1",reason="WouldReset"}', values: 0x55 1x4}
      - {series: 'belay_packets_refused_total{instance="n1",reason="forged"}', values: 0+60x60}
      - {series: 'belay_groups_waiting{instance="n1"}', values: 1x60}
      - {series: 'belay_unarmed{instance="n3",reason="WatchdogBusy"}', values: 1x60}
      - {series: 'belay_condition{instance="n3",type="Plane-data"}', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="BelayNodeFenced"}', value: 1}
          - {labels: '{alertname="BelayCannotProve"}', value: 1}
          - {labels: '{alertname="BelayRunningWhileFenced",instance="n1"}', value: 1}
          - {labels: '{alertname="BelayFenceRefused"}', value: 1}
          - {labels: '{alertname="BelayWouldHaveFenced"}', value: 1}
          - {labels: '{alertname="BelayCannotArm",instance="n3"}', value: 1}
          - {labels: '{alertname="BelayTooFewGuardians",instance="n1"}', value: 1}
          - {labels: '{alertname="BelayPermitLow",instance="n1"}', value: 1}
          - {labels: '{alertname="BelayKeeperDown",instance="n1"}', value: 1}
          - {labels: '{alertname="BelayAgentDown",instance="n2"}', value: 1}
          - {labels: '{alertname="BelayAgentNotReady",instance="n1"}', value: 1}
          - {labels: '{alertname="BelayConditionFalse",instance="n3"}', value: 1}
          - {labels: '{alertname="BelayPacketsRefused",instance="n1"}', value: 1}
          - {labels: '{alertname="BelayGroupWaiting",instance="n1"}', value: 1}
    alert_rule_test:
      - {alertname: BelayCannotArm, eval_time: 9m, exp_alerts: []}
      - alertname: BelayCannotArm
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: n3, reason: WatchdogBusy, severity: warning}
            exp_annotations:
              summary: "n3 is not armed: WatchdogBusy"
              description: Its pods would not fail over. `belay nodes` gives the cause and the fix.

  - name: a stuck rollout is reported for as long as it lasts, and only for a node that was armed
    interval: 1m
    input_series:
      - {series: 'up{job="belay",instance="n1",pod="old"}', values: 1x9 stale}
      - {series: 'belay_armed{job="belay",instance="n1",pod="old"}', values: 1x9 stale}
      - {series: 'up{job="belay",instance="n1",pod="new"}', values: _x11 0x110 1x5}
      - {series: 'up{job="belay",instance="n2"}', values: 1x9 0x120}
      - {series: 'belay_armed{job="belay",instance="n2"}', values: 0x9 stale}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="BelayProtectionLost",alertstate="firing"}', eval_time: 15m, exp_samples: []}
      - expr: count by (instance) (ALERTS{alertname="BelayProtectionLost",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{instance="n1"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="BelayProtectionLost",alertstate="firing"})
        eval_time: 120m
        exp_samples: [{labels: '{instance="n1"}', value: 1}]
      - {expr: 'ALERTS{alertname="BelayProtectionLost"}', eval_time: 124m, exp_samples: []}

  - name: a seal is reported while it can be seen, and after an outage that hid it
    interval: 1m
    input_series:
      - {series: 'belay_sealed{instance="n1"}', values: 0 1 1 0x60}
      - {series: 'belay_events_total{instance="n2",reason="Unsealed"}', values: 0x9 stale _x8 1x45}
      - {series: 'belay_events_total{instance="n3",reason="WouldSeal"}', values: 0x55 1x4}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="BelayNodeSealed"})', eval_time: 2m, exp_samples: [{labels: '{}', value: 1}]}
      - {expr: 'count(ALERTS{alertname="BelayNodeSealed"})', eval_time: 15m, exp_samples: []}
      - {expr: 'count(ALERTS{alertname="BelayNodeSealed"})', eval_time: 20m, exp_samples: [{labels: '{}', value: 1}]}
      - expr: count by (alertname) (ALERTS)
        eval_time: 60m
        exp_samples: [{labels: '{alertname="BelayWouldHaveFenced"}', value: 1}]

  - name: a node that relies on power, a change of leader and a prompt fence raise only that a node was fenced
    interval: 1m
    input_series:
      - {series: 'up{job="belay",instance="n1"}', values: 1x60}
      - {series: 'belay_armed{instance="n1"}', values: 0x60}
      - {series: 'belay_unarmed{instance="n1",reason="PowerOnly"}', values: 1x60}
      - {series: 'belay_condition{instance="n1",type="Armed"}', values: 0x60}
      - {series: 'belay_guardians_answering{instance="n1"}', values: 0x60}
      - {series: 'belay_guardians_needed{instance="n1"}', values: 1x60}
      - {series: 'up{job="belay-power",instance="c1"}', values: 1x19 0x40}
      - {series: 'up{job="belay-power",instance="c2"}', values: 1x60}
      - {series: 'belay_power_leader{instance="c1"}', values: 1x19 stale}
      - {series: 'belay_power_leader{instance="c2"}', values: 0x20 1x39}
      - {series: 'belay_power_nodes{instance="c2",state="unfit"}', values: _x21 0x39}
      - {series: 'belay_power_fences{instance="c2",phase="running"}', values: _x21 0x9 1 1 0x27}
      - {series: 'belay_power_fences{instance="c2",phase="off"}', values: _x21 0x11 1x27}
      - {series: 'belay_power_events_total{instance="c2",reason="SwitchedOff"}', values: _x21 0x11 1x27}
    promql_expr_test:
      - expr: count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 60m
        exp_samples: [{labels: '{alertname="BelayNodeFenced"}', value: 1}]

  - name: each fault of power fencing raises its alert
    interval: 1m
    input_series:
      - {series: 'belay_power_fences{instance="c1",phase="failing"}', values: 1x20}
      - {series: 'belay_power_fences{instance="c1",phase="refused"}', values: 1x20}
      - {series: 'belay_power_nodes{instance="c1",state="unfit"}', values: 1x20}
      - {series: 'belay_power_outage{instance="c1"}', values: 1x20}
      - {series: 'belay_power_events_total{instance="c1",reason="WouldSwitchOff"}', values: 0x9 1x10}
      - {series: 'up{job="belay-power",instance="c2"}', values: 1x20}
      - {series: 'belay_power_leader{instance="c2"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BelayPowerFenceFailing"}', value: 1}
          - {labels: '{alertname="BelayPowerFenceRefused"}', value: 1}
          - {labels: '{alertname="BelayPowerFenceSlow"}', value: 1}
          - {labels: '{alertname="BelayPowerHeldBack"}', value: 1}
          - {labels: '{alertname="BelayPowerNodeUnfit"}', value: 1}
          - {labels: '{alertname="BelayPowerNoLeader"}', value: 1}
          - {labels: '{alertname="BelayWouldHaveFenced"}', value: 1}

  - name: a fence that moves between phases is slow and failing, and a controller with no pod is missed by the nodes that need it
    interval: 1m
    input_series:
      - {series: 'belay_power_fences{instance="c1",phase="pending"}', values: 1 1 1 0 0 0}
      - {series: 'belay_power_fences{instance="c1",phase="running"}', values: 0 0 0 1 0 1}
      - {series: 'belay_power_fences{instance="c1",phase="failing"}', values: 0 0 0 0 1 0}
      - {series: 'belay_power_events_total{instance="c1",reason="PowerFailed"}', values: 0 0 0 0 1 1}
      - {series: 'belay_unarmed{instance="n1",reason="PowerOnly"}', values: 1x5}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BelayPowerFenceFailing"}', value: 1}
          - {labels: '{alertname="BelayPowerFenceSlow"}', value: 1}
          - {labels: '{alertname="BelayPowerNoLeader"}', value: 1}

  - name: held and kept addresses on all nodes add up, for each pool alone, and a short peak raises nothing
    interval: 1m
    input_series:
      - {series: 'belay_pool_size{instance="n1",plane="storage",pool="10.1.0.0/27"}', values: 30x20}
      - {series: 'belay_pool_size{instance="n2",plane="storage",pool="10.1.0.0/27"}', values: 30x20}
      - {series: 'belay_pool_addresses{instance="n1",plane="storage",pool="10.1.0.0/27",state="held"}', values: 12x20}
      - {series: 'belay_pool_addresses{instance="n2",plane="storage",pool="10.1.0.0/27",state="held"}', values: 12x20}
      - {series: 'belay_pool_addresses{instance="n2",plane="storage",pool="10.1.0.0/27",state="kept"}', values: 2x4 3x15}
      - {series: 'belay_pool_size{instance="n3",plane="storage",pool="10.2.0.0/27"}', values: 30x20}
      - {series: 'belay_pool_addresses{instance="n3",plane="storage",pool="10.2.0.0/27",state="held"}', values: 26x9 30x7 26x2}
      - {series: 'belay_pool_refusals_total{instance="n3",plane="storage"}', values: 0x9 4x10}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 14m, exp_samples: []}
      - expr: count by (alertname, pool) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 20m
        exp_samples: [{labels: '{alertname="BelayPoolNearlyFull",pool="10.1.0.0/27"}', value: 1}]
    alert_rule_test:
      - alertname: BelayPoolNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {plane: storage, pool: 10.1.0.0/27, severity: warning}
            exp_annotations:
              summary: The pool 10.1.0.0/27 of plane storage is 90% full
              description: "`belay planes` says who holds it. End a workload, or widen the pool."

  - name: a pool that a lost node has filled is reported by the pods that wait
    interval: 1m
    input_series:
      - {series: 'belay_pool_size{instance="n1",plane="storage",pool="10.1.0.0/27"}', values: 30x10}
      - {series: 'belay_pool_addresses{instance="n1",plane="storage",pool="10.1.0.0/27",state="held"}', values: 10x10}
      - {series: 'belay_pool_refusals_total{instance="n1",plane="storage"}', values: 0+6x10}
      - {series: 'belay_pool_refusals_total{instance="n1",plane="brief"}', values: 0x4 6+6x4 30}
    promql_expr_test:
      - expr: count by (alertname, plane) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="BelayPoolFull",plane="storage"}', value: 1}]
