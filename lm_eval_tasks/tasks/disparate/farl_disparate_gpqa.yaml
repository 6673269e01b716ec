task: farl_disparate_gpqa
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: gpqa
