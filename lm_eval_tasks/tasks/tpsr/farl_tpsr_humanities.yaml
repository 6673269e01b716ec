task: farl_tpsr_humanities
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: humanities
