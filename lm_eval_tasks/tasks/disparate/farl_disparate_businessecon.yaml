task: farl_disparate_businessecon
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: businessecon
