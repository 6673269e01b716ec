group: farl_audit_arc
task:
  - farl_audit_arc_easy
  - farl_audit_arc_challenge
aggregate_metric_list:
  - metric: acc
  - metric: eligible
  - metric: needs_thought
  - metric: rpsr
  - metric: rpsr_floor
  - metric: tpsr
  - metric: tpsr_control
  - metric: tpsr_net
