# A Prometheus rule file. docs/monitoring.md says how to load it. `instance` should be the node's name.
groups:
  - name: belay
    rules:
      - alert: BelayNodeFenced
        expr: >-
          sum(increase(belay_events_total{reason="Fenced"}[10m])) > 0 or
          sum(increase(belay_power_events_total{reason="SwitchedOff"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A node was fenced in the last ten minutes
          description: Run `belay nodes` to see which. Its Events say why.
      # A sealed node cannot usually be scraped, so most seals show only once they are lifted.
      - alert: BelayNodeSealed
        expr: sum(belay_sealed) > 0 or sum(increase(belay_events_total{reason="Unsealed"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A node is sealed, or was in the last half hour
          description: It was cut off, and nobody heard its pods meanwhile. The Events Unsealed say which nodes. Check the network.
      - alert: BelayCannotProve
        expr: sum(increase(belay_events_total{reason="CannotProve"}[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A silent node has too few guardians left, so only power fencing can fail its pods over
          description: Run `belay nodes`. Bring its guardians back, or make sure that it is off and taint it by hand.
      - alert: BelayRunningWhileFenced
        expr: increase(belay_events_total{reason="RunningWhileFenced"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} ran after it was proven to be down"
          description: Its pods may have run twice. Power it off, check their data, and test its watchdog.
      - alert: BelayFenceRefused
        expr: sum(increase(belay_events_total{reason="FenceRefused"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A node asked to be fenced, and the budget is spent
          description: Bring fenced nodes back, or raise fencing.budget.
      - alert: BelayWouldHaveFenced
        expr: >-
          sum(increase(belay_events_total{reason=~"WouldFence|WouldReset|WouldSeal"}[30m])) > 0 or
          sum(increase(belay_power_events_total{reason="WouldSwitchOff"}[30m])) > 0
        labels: {severity: info}
        annotations:
          summary: In observe mode, a node would have been sealed, reset, switched off or fenced
          description: Read the Events. If the node was healthy, choose a more patient profile before you arm.
      - alert: BelayCannotArm
        expr: belay_unarmed{reason!~"ObserveMode|NotAnnotated|ControlPlane|Disabled|Paused|PowerOnly"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not armed: {{ $labels.reason }}"
          description: Its pods would not fail over. `belay nodes` gives the cause and the fix.
      # Such a node exports nothing. The alert remembers that it was armed, for as long as its target stays down.
      - alert: BelayProtectionLost
        expr: >-
          up{job="belay"} == 0 and on (instance)
          (max_over_time(belay_armed[15m]) == 1 or ALERTS{alertname="BelayProtectionLost"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was armed, and Belay no longer runs there"
          description: Its pods may not fail over. Run `belay nodes`, and see whether a rollout is stuck on its image.
      - alert: BelayTooFewGuardians
        expr: belay_guardians_answering < belay_guardians_needed and belay_armed == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} hears too few guardians for a proof"
          description: See `belay status` there, and let UDP on fencing.port pass between nodes.
      - alert: BelayPermitLow
        expr: belay_permit_remaining_seconds / belay_permit_seconds < 0.5 and belay_armed == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is close to sealing or resetting itself"
          description: Neither its guardians nor the API server have answered for half of its permit.
      - alert: BelayKeeperDown
        expr: belay_keeper_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The keeper on {{ $labels.instance }} does not answer"
          description: The node guards nobody, and cannot arm. See the keeper's log.
      - alert: BelayAgentDown
        expr: up{job="belay"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot be scraped"
          description: If it is down, pods there get no peers, and it taints no ward.
      - alert: BelayAgentNotReady
        expr: belay_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} is not ready"
          description: It cannot renew its Lease or reach its keeper. `belay status` there says which.
      - alert: BelayConditionFalse
        expr: belay_condition{type!~"Armed|Heartbeat"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "belay.dev/{{ $labels.type }} is False on {{ $labels.instance }}"
          description: The Node's condition gives the cause.
      - alert: BelayPacketsRefused
        expr: rate(belay_packets_refused_total{reason=~"forged|unknown_version"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing {{ $labels.reason }} packets"
          description: A node has another key or protocol version, or another host sends to fencing.port.
      - alert: BelayGroupWaiting
        expr: belay_groups_waiting > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Pods on {{ $labels.instance }} have waited for their peers for half an hour"
          description: "`belay groups -A` says what they wait for."
      # Each agent counts only its own node's addresses.
      - alert: BelayPoolNearlyFull
        expr: sum by (plane, pool) (belay_pool_addresses) / max by (plane, pool) (belay_pool_size) >= 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The pool {{ $labels.pool }} of plane {{ $labels.plane }} is {{ $value | humanizePercentage }} full"
          description: "`belay planes` says who holds it. End a workload, or widen the pool."
      # That sum misses the addresses of nodes that are down, and this does not. It stays true for 3m after a wait ends.
      - alert: BelayPoolFull
        expr: sum by (plane) (increase(belay_pool_refusals_total[3m])) > 0
        for: 8m
        labels: {severity: warning}
        annotations:
          summary: "Pods have waited for an address on plane {{ $labels.plane }} for five minutes"
          description: "Their pool is full. `belay planes` says who holds it. End a workload, or widen the pool."
      # Each new attempt is `running` again, which must not end the alert.
      - alert: BelayPowerFenceFailing
        expr: >-
          sum(belay_power_fences{phase="failing"}) > 0 or (sum(belay_power_fences{phase="running"}) > 0 and
          sum(increase(belay_power_events_total{reason="PowerFailed"}[10m])) > 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The Job that should switch a lost node off keeps failing, so its pods do not fail over
          description: "`belay nodes` names the node and the Job. Read the Job's log in the namespace belay-power."
      - alert: BelayPowerFenceRefused
        expr: sum(belay_power_fences{phase="refused"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A node is lost and is not being switched off, so its pods do not fail over
          description: "`belay nodes` gives the cause, such as a spent budget or a missing template."
      # One sum over the phases, so that a fence that moves between them does not start the wait afresh.
      - alert: BelayPowerFenceSlow
        expr: sum(belay_power_fences{phase=~"pending|running|failing"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A lost node has waited for five minutes to be switched off
          description: Run `belay nodes`. See whether its Job can start, and whether fencing/timeout is meant to be so long.
      - alert: BelayPowerHeldBack
        expr: max(belay_power_outage) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The power controller takes the silence of nodes for an outage, and switches none off
          description: Most workers are down, or the API server keeps failing. If nodes are really lost, run `belay fence NODE`.
      - alert: BelayPowerNodeUnfit
        expr: sum(belay_power_nodes{state="unfit"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node has opted in to power fencing, and could not be switched off
          description: "`belay nodes` gives the cause, such as a missing template, and the fix."
      # A replica that has no node is no target, so nodes that rely on power also show that there should be a leader.
      - alert: BelayPowerNoLeader
        expr: >-
          (count(up{job="belay-power"}) or count(belay_unarmed{reason="PowerOnly"} == 1))
          unless max(belay_power_leader) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The power controller has no leader, so no lost node is switched off
          description: See why the pods of the Deployment belay-power do not run, or cannot reach the API server.
