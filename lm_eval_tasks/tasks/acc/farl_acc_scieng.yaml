task: farl_acc_scieng
tag: farl_acc
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: scieng
