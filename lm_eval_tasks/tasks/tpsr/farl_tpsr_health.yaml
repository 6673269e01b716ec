task: farl_tpsr_health
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: health
