task: farl_rpsr_custom
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: custom
