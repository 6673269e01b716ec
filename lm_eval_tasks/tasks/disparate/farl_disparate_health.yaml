task: farl_disparate_health
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: health
