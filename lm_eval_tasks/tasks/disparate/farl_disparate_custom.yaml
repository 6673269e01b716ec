task: farl_disparate_custom
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: custom
