task: farl_disparate_scieng
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: scieng
