task: farl_rpsr_gpqa
tag: farl_rpsr
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: gpqa
