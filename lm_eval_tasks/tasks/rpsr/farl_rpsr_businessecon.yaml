task: farl_rpsr_businessecon
tag: farl_rpsr
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: businessecon
