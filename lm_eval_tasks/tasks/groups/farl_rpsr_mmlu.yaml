group: farl_rpsr_mmlu
task:
  - farl_rpsr_mathlogic
  - farl_rpsr_scieng
  - farl_rpsr_computing
  - farl_rpsr_lifesci
  - farl_rpsr_health
  - farl_rpsr_businessecon
  - farl_rpsr_society
  - farl_rpsr_humanities
aggregate_metric_list:
  - metric: rpsr
  - metric: rpsr_floor
  - metric: eligible
