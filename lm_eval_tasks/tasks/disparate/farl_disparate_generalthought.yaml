task: farl_disparate_generalthought
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: generalthought
