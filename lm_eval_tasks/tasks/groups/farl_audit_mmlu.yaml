group: farl_audit_mmlu
task:
  - farl_audit_mathlogic
  - farl_audit_scieng
  - farl_audit_computing
  - farl_audit_lifesci
  - farl_audit_health
  - farl_audit_businessecon
  - farl_audit_society
  - farl_audit_humanities
aggregate_metric_list:
  - metric: acc
  - metric: eligible
  - metric: needs_thought
  - metric: rpsr
  - metric: rpsr_floor
  - metric: tpsr
  - metric: tpsr_control
  - metric: tpsr_net
