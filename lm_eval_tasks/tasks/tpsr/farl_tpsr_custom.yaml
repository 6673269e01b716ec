task: farl_tpsr_custom
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: custom
