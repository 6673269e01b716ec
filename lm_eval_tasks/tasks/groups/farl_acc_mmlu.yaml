group: farl_acc_mmlu
task:
  - farl_acc_mathlogic
  - farl_acc_scieng
  - farl_acc_computing
  - farl_acc_lifesci
  - farl_acc_health
  - farl_acc_businessecon
  - farl_acc_society
  - farl_acc_humanities
aggregate_metric_list:
  - metric: acc
