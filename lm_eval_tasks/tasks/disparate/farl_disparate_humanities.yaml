task: farl_disparate_humanities
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: humanities
