task: farl_rpsr_chains
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: chains
