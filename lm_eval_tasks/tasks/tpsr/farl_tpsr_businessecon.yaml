task: farl_tpsr_businessecon
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: businessecon
