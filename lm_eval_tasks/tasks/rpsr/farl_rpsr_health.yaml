task: farl_rpsr_health
tag: farl_rpsr
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: health
