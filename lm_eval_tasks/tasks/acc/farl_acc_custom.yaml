task: farl_acc_custom
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: custom
