task: farl_acc_health
tag: farl_acc
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: health
