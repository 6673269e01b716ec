task: farl_tpsr_gpqa
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: gpqa
