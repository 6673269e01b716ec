task: farl_acc_society
tag: farl_acc
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: society
