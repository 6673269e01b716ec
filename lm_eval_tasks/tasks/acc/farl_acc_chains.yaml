task: farl_acc_chains
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: chains
