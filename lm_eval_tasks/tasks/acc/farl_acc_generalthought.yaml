task: farl_acc_generalthought
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: generalthought
