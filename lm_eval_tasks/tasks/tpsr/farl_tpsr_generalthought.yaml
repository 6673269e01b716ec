task: farl_tpsr_generalthought
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: generalthought
