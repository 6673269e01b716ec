group: farl_acc_arc
task:
  - farl_acc_arc_easy
  - farl_acc_arc_challenge
aggregate_metric_list:
  - metric: acc
