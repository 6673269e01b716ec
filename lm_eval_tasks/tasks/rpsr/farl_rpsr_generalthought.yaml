task: farl_rpsr_generalthought
class: !function lm_eval_tasks.task.FarlTask
measure: rpsr
question_set: generalthought
