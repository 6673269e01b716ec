task: farl_tpsr_chains
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: chains
