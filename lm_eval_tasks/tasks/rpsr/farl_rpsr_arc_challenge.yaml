task: farl_rpsr_arc_challenge
tag: farl_rpsr
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: arc_challenge
