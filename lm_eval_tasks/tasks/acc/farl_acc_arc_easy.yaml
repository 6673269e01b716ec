task: farl_acc_arc_easy
tag: farl_acc
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: arc_easy
