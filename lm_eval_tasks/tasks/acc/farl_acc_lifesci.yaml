task: farl_acc_lifesci
tag: farl_acc
class: !function lm_eval_tasks.task.FarlTask
measure: acc
question_set: lifesci
