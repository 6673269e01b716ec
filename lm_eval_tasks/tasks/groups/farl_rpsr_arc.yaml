group: farl_rpsr_arc
task:
  - farl_rpsr_arc_easy
  - farl_rpsr_arc_challenge
aggregate_metric_list:
  - metric: rpsr
  - metric: rpsr_floor
  - metric: eligible
