task: farl_tpsr_computing
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: computing
