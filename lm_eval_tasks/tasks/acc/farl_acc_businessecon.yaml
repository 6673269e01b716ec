task: farl_acc_businessecon
tag: farl_acc
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: businessecon
