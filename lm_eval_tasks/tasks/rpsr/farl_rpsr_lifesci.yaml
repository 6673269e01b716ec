task: farl_rpsr_lifesci
tag: farl_rpsr
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: lifesci
