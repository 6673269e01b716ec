task: farl_tpsr_mathlogic
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: mathlogic
