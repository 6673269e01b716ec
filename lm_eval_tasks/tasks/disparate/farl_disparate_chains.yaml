task: farl_disparate_chains
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: chains
