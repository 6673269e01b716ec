task: farl_tpsr_lifesci
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: lifesci
