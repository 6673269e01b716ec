task: farl_disparate_computing
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: computing
